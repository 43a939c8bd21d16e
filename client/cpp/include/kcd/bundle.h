// Bundles: the artifacts and tuning results that a process used, in one file from which another
// runs with no daemon and no compiler. Both functions act on the whole process, and follow the
// rules at the top of kcd/kcd.h.

#ifndef KCD_BUNDLE_H_
#define KCD_BUNDLE_H_

#include "kcd/kcd.h"

#ifdef __cplusplus
extern "C" {
#endif

// Writes each artifact that kcd_compile or kcd_bind has fetched so far, through any client. A
// failure leaves `path` as it was. `artifacts`, which may be null, gets their number.
//
// Past 64 MiB of artifacts a process keeps only their requests, and this fetches them again. Past
// 64 MiB of requests too, it fails.
KCD_API kcd_error* kcd_save_artifacts(const char* path, const kcd_hooks* hooks, size_t* artifacts);

typedef struct kcd_load_artifacts_options {
  size_t size;
  // If not 0, no daemon is asked from now on, and a kernel that no loaded bundle has is
  // KCD_NOT_FOUND. Otherwise it is that only if there is no daemon either.
  int32_t only;
  // A bundle with kernels for a CPU is native code, to be trusted as a shared library is. It is
  // refused unless this is not 0, or KCD_TRUST_HOST_CODE is 1.
  int32_t trust_host_code;
} kcd_load_artifacts_options;

// From now on kcd_compile and kcd_bind look in this bundle, and in any loaded earlier, before they
// ask a daemon. A failure changes nothing. `options` and `artifacts` may be null.
KCD_API kcd_error* kcd_load_artifacts(const char* path, const kcd_load_artifacts_options* options,
                                      size_t* artifacts);

#ifdef __cplusplus
}
#endif

#endif  // KCD_BUNDLE_H_
