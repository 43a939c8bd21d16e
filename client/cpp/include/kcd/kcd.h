// kcd's C API: compile a kernel, bind it to operands, and launch it.
//
// A function that can fail returns null, or an error that the caller frees. Any thread may use any
// handle, and handles may be freed in any order. Freeing null does nothing. Any thread may fork,
// and the child may use its parent's handles. A fork waits up to 30 s for other threads to leave
// kcd, and a child that a hook forks must not return from the hook.
//
// A struct starts with `size`, which the caller sets to its sizeof, also when the struct is to be
// filled in. Later versions only add members at the end, and 0 will be their default.

#ifndef KCD_KCD_H_
#define KCD_KCD_H_

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define KCD_API __attribute__((visibility("default")))

// Such as "0.1.0".
KCD_API const char* kcd_version(void);

// Errors

// Numbered as gRPC's status codes. Treat any other as a plain failure.
enum kcd_code {
  KCD_CANCELLED = 1,            // kcd_hooks.interrupted said so
  KCD_INVALID_ARGUMENT = 3,     // the request or an operand is wrong
  KCD_DEADLINE_EXCEEDED = 4,    // the compile took too long
  KCD_NOT_FOUND = 5,            // the kernel is not in the bundle (kcd/bundle.h)
  KCD_RESOURCE_EXHAUSTED = 8,   // memory, or the daemon's queue
  KCD_FAILED_PRECONDITION = 9,  // the GPU, the driver or a version does not suit
  KCD_BIND_AGAIN = 10,          // see kcd_launch
  KCD_FAULT = 11,               // see kcd_check
  KCD_INTERNAL = 13,            // the compiler failed, or a checked result is wrong
  KCD_NO_DAEMON = 14,
  KCD_DAMAGED = 15  // the artifact is cut, damaged or malformed
};

typedef struct kcd_error kcd_error;

KCD_API int32_t kcd_error_code(const kcd_error* error);
// What was wrong, where, and the cure. It lasts as long as the error. Characters that drive a
// terminal or reorder text are escaped.
KCD_API const char* kcd_error_message(const kcd_error* error);
KCD_API void kcd_error_free(kcd_error* error);

// Clients

typedef struct kcd_client kcd_client;

typedef struct kcd_client_options {
  size_t size;
  // unix:PATH, HOST:PORT or tls:HOST:PORT. If null: KCD_ADDRESS, or else the system service if it
  // can serve, or else the user's own daemon, which is started when needed.
  const char* address;
  // A folder in which the user's own daemon finds NVRTC, if that is in none of the usual places.
  const char* nvrtc_fallback;
} kcd_client_options;

// `options` may be null. The client's KCD_* variables are read here, once. Nothing is contacted
// until the first compile.
KCD_API kcd_error* kcd_client_create(const kcd_client_options* options, kcd_client** client);
KCD_API void kcd_client_free(kcd_client* client);

// For the calls that may wait for the daemon. The struct and each function may be null. They run on
// the calling thread, during the call.
typedef struct kcd_hooks {
  size_t size;
  void* user;
  // Asked every 50 ms of a wait. Anything but 0 ends the call with KCD_CANCELLED.
  int32_t (*interrupted)(void* user);
  // The kernel is right, but may not be what was meant, or is slow.
  void (*warn)(void* user, const char* message);
} kcd_hooks;

// Kernels

typedef struct kcd_kernel kcd_kernel;

// `request` is a kcd.v1.CompileKernelRequest in JSON or in protobuf's text format. Without a
// `target` it is compiled for the current GPU, or with one such as "cuda:1" for that GPU, and again
// for any other kind that it is bound to.
KCD_API kcd_error* kcd_compile(kcd_client* client, const char* request, size_t request_bytes,
                               const kcd_hooks* hooks, kcd_kernel** kernel);

// The number of the GPU that is current on the calling thread, for a request that another thread
// will compile. -1 if there is no GPU.
KCD_API int32_t kcd_current_device(void);

// Takes an artifact file's bytes. The daemon is needed only if operands call for another variant.
KCD_API kcd_error* kcd_load(kcd_client* client, const void* artifact, size_t artifact_bytes,
                            kcd_kernel** kernel);

// The artifact that the kernel began with. It lasts as long as the kernel.
KCD_API const void* kcd_kernel_artifact(const kcd_kernel* kernel, size_t* artifact_bytes);

// That artifact's target, such as "sm_90a". One that starts with "host" is a CPU's: the kernel
// takes host memory, and its artifact is native code, to be trusted as a shared library is.
KCD_API const char* kcd_kernel_target(const kcd_kernel* kernel);

KCD_API void kcd_kernel_free(kcd_kernel* kernel);

// Binding and launching

typedef union kcd_value {
  void* address;    // a tensor's first element, in device memory
  int64_t integer;  // an integer or bool scalar
  double real;      // a float scalar
} kcd_value;

enum kcd_kind { KCD_TENSOR = 0, KCD_INTEGER = 1, KCD_REAL = 2 };

typedef struct kcd_operand {
  size_t size;
  const char* name;
  // Which member of `value` is set.
  int32_t kind;
  // Whether the kernel writes it. Filled in by kcd_binding_operand, and ignored by kcd_bind.
  int32_t written;
  kcd_value value;

  // The rest is for tensors. Sizes and strides count elements; null strides mean contiguous.
  const char* dtype;
  size_t rank;
  const int64_t* sizes;
  const int64_t* strides;
} kcd_operand;

// A kernel made ready for one device and one set of shapes.
typedef struct kcd_binding kcd_binding;

// `operands` go by name, in any order. Outputs, and scalars that have a default, may be left out.
// `device` is a CUDA ordinal, or -1 for that of the current context or for the host. This may ask
// the daemon for another variant. For shapes that the kernel has seen, it is one look-up.
KCD_API kcd_error* kcd_bind(kcd_kernel* kernel, int32_t device, const kcd_operand* operands,
                            size_t count, const kcd_hooks* hooks, kcd_binding** binding);

// All of the kernel's operands, in its own order: the tensors and then the scalars. An output that
// was left out has a null address, and the sizes and strides to allocate it with. What `operand`
// points to lasts as long as the binding.
KCD_API size_t kcd_binding_operand_count(const kcd_binding* binding);
KCD_API kcd_error* kcd_binding_operand(const kcd_binding* binding, size_t index,
                                       kcd_operand* operand);

KCD_API size_t kcd_binding_workspace_bytes(const kcd_binding* binding);

// Enqueues the kernel on `stream`, a CUstream or cudaStream_t, in the current context if that is on
// the binding's device and otherwise in the device's primary context. It never waits, and may be
// captured in a CUDA graph.
//
// `values` has one for each operand, in the order and of the kind that kcd_binding_operand gives.
// `workspace` is device memory, 256-byte aligned, that the launch has to itself. If it is null, it
// is taken from the stream's memory pool.
//
// After any of these errors nothing was enqueued:
//   KCD_INVALID_ARGUMENT  An output overlaps another tensor, or a value is wrong.
//   KCD_BIND_AGAIN        An address is less aligned than those that were bound, or an integer
//                         changes a shape. Call kcd_bind with the new operands.
//   KCD_FAULT             As from kcd_check, for a launch on this device that has already run.
//
// A host kernel ignores `stream`, and has ended when this returns. KCD_FAULT is then its own.
KCD_API kcd_error* kcd_launch(const kcd_binding* binding, const kcd_value* values, void* workspace,
                              void* stream);

KCD_API void kcd_binding_free(kcd_binding* binding);

// Waits for every device that kcd has used. KCD_FAULT, once, if a kernel met an index out of range
// or an integer division by zero, which made NaN of the floats that it reached. A fault that no
// call has returned is written to stderr when the process ends.
KCD_API kcd_error* kcd_check(void);

#ifdef __cplusplus
}
#endif

#endif  // KCD_KCD_H_
