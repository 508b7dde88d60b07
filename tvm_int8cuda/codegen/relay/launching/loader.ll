; Carries a shared library of kernels inside TVM's own LLVM module, opens it at the first call, and
; has it run a command list. embedding.py fills in the fields. Lists with the same kernels share one.

@${library}.image = linkonce_odr hidden constant [${size} x i8] c"${image}"
@${library}.run = linkonce_odr hidden global i8* null
@${library}.handle = linkonce_odr hidden global i8* null
@${name}.text = linkonce_odr hidden constant [${length} x i8] c"${text}\00"
@${name}.symbol = private constant [20 x i8] c"int8cuda_run_region\00"
@${name}.path = private constant [17 x i8] c"/proc/self/fd/%d\00"

declare i32 @memfd_create(i8*, i32)
declare i64 @write(i32, i8*, i64)
declare i32 @snprintf(i8*, i64, i8*, ...)
declare i8* @dlopen(i8*, i32)
declare i8* @dlsym(i8*, i8*)
declare i8* @dlerror()

; Returns null, or a message.
define i8* @${name}(i8* %stream, ${parameters}) {
start:
  %arguments = alloca [${count} x i8*]
  %buffer = alloca i8, i32 32
${stores}
  %known = load atomic i8*, i8** @${library}.run acquire, align 8
  %missing = icmp eq i8* %known, null
  br i1 %missing, label %open, label %call

open:
  ; The file stays open, so that no later library gets the same path.
  %symbol = bitcast [20 x i8]* @${name}.symbol to i8*
  %image = bitcast [${size} x i8]* @${library}.image to i8*
  %path = bitcast [17 x i8]* @${name}.path to i8*
  %file = call i32 @memfd_create(i8* %symbol, i32 1)
  %written = call i64 @write(i32 %file, i8* %image, i64 ${size})
  %length = call i32 (i8*, i64, i8*, ...) @snprintf(i8* %buffer, i64 32, i8* %path, i32 %file)
  %opened_now = call i8* @dlopen(i8* %buffer, i32 2)
  %failed = icmp eq i8* %opened_now, null
  br i1 %failed, label %fail, label %opened

fail:
  %reason = call i8* @dlerror()
  ret i8* %reason

opened:
  ; Two threads may get here at once. The first one's copy is the one that both use.
  %race = cmpxchg i8** @${library}.handle, i8* null, i8* %opened_now acq_rel acquire
  %kept = load i8*, i8** @${library}.handle
  %found = call i8* @dlsym(i8* %kept, i8* %symbol)
  store atomic i8* %found, i8** @${library}.run release, align 8
  br label %call

call:
  %run = phi i8* [%known, %start], [%found, %opened]
  %function = bitcast i8* %run to i8* (i8*, i8*, i8**, i8*)*
  %library = load i8*, i8** @${library}.handle
  %text = bitcast [${length} x i8]* @${name}.text to i8*
  %first = bitcast [${count} x i8*]* %arguments to i8**
  %status = call i8* %function(i8* %library, i8* %text, i8** %first, i8* %stream)
  ret i8* %status
}
