; Carries a kernel's shared library inside TVM's own LLVM module, and opens it at the first call.
; embedding.py fills in the fields.

@${name}.image = linkonce_odr hidden constant [${size} x i8] c"${image}"
@${name}.entry = linkonce_odr hidden global i8* null
@${name}.symbol = private constant [6 x i8] c"entry\00"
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
  %known = load atomic i8*, i8** @${name}.entry acquire, align 8
  %missing = icmp eq i8* %known, null
  br i1 %missing, label %open, label %call

open:
  ; The file stays open, so that no later library gets the same path.
  %symbol = bitcast [6 x i8]* @${name}.symbol to i8*
  %image = bitcast [${size} x i8]* @${name}.image to i8*
  %path = bitcast [17 x i8]* @${name}.path to i8*
  %file = call i32 @memfd_create(i8* %symbol, i32 1)
  %written = call i64 @write(i32 %file, i8* %image, i64 ${size})
  %length = call i32 (i8*, i64, i8*, ...) @snprintf(i8* %buffer, i64 32, i8* %path, i32 %file)
  %library = call i8* @dlopen(i8* %buffer, i32 2)
  %failed = icmp eq i8* %library, null
  br i1 %failed, label %fail, label %opened

fail:
  %reason = call i8* @dlerror()
  ret i8* %reason

opened:
  %found = call i8* @dlsym(i8* %library, i8* %symbol)
  store atomic i8* %found, i8** @${name}.entry release, align 8
  br label %call

call:
  %entry = phi i8* [%known, %start], [%found, %opened]
  %function = bitcast i8* %entry to i8* (i8**, i8*)*
  %first = bitcast [${count} x i8*]* %arguments to i8**
  %status = call i8* %function(i8** %first, i8* %stream)
  ret i8* %status
}
