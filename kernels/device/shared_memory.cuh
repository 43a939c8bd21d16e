// A block's dynamic shared memory, in which a fused kernel's planner lays out all that it shares.

#pragma once

extern __shared__ __align__(16) unsigned char kcd_shared[];
