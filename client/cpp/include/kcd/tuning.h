// Autotuning, in kcd's C API.
//
// A kernel from kcd_compile needs none of this to gain from tuning: kcd_bind follows the records
// that the daemon had when the process first compiled.

#ifndef KCD_TUNING_H_
#define KCD_TUNING_H_

#include "kcd/kcd.h"

#ifdef __cplusplus
extern "C" {
#endif

// Times the kernel's configurations on these operands, which are as for kcd_bind, and has the
// daemon keep the fastest. Later calls of kcd_bind use it for every shape of the same class.
//
// The inputs must be ready on `stream`, which it waits for. It writes to no operand, and needs
// memory for two copies of the outputs. Nothing is timed if there is a record already, if the
// kernel ignores tuning, or while `stream` is being captured. `timed` may be null, or gets the
// number of configurations that were. After an error the kernel still works as it did.
KCD_API kcd_error* kcd_tune(kcd_client* client, kcd_kernel* kernel, int32_t device,
                            const kcd_operand* operands, size_t count, void* stream,
                            const kcd_hooks* hooks, size_t* timed);

// Has the daemon compile what kcd_tune would time for this request, which is as for kcd_compile,
// and waits until it has. kcd_tune does not need it, but takes one kernel at a time. Calling this
// first, on a thread for each kernel, lets all their configurations compile side by side.
KCD_API kcd_error* kcd_prepare_tuning(kcd_client* client, const char* request, size_t request_bytes,
                                      const kcd_hooks* hooks);

// From now on, the kernel is bound as its request says, whatever records there are.
KCD_API void kcd_kernel_ignore_tuning(kcd_kernel* kernel);

// As a request's `configuration`: "" for the default. It lasts as long as the binding.
KCD_API const char* kcd_binding_configuration(const kcd_binding* binding);

#ifdef __cplusplus
}
#endif

#endif  // KCD_TUNING_H_
