; A handler for XLA's foreign function interface, laid out as in its c_api.h.
;
; Its one attribute is the address of a function that describes a failure, followed by a record for
; `einsmith_run`.

%list = type { i64, ptr, i64, ptr, ptr }
%frame = type { i64, ptr, ptr, ptr, i32, %list, %list, { i64, ptr, i64, ptr, ptr, ptr } }
%version = type { i64, ptr, i32, i32 }
%extension = type { i64, i32, ptr, ptr }
%metadata = type { i64, %version, i32 }
%api = type { i64, ptr, %version, ptr, ptr }
%buffer = type { i64, ptr, i32, ptr }
%error = type { i64, ptr, ptr, i32 }

declare i64 @einsmith_run(ptr, ptr, ptr, ptr)
@einsmith_caller = external global i64

define internal ptr @append(ptr %to, %list %list) {
entry:
  %count = extractvalue %list %list, 2
  %buffers = extractvalue %list %list, 4
  br label %test
test:
  %n = phi i64 [0, %entry], [%n.next, %copy]
  %slot = getelementptr ptr, ptr %to, i64 %n
  %left = icmp slt i64 %n, %count
  br i1 %left, label %copy, label %done
copy:
  %item = getelementptr ptr, ptr %buffers, i64 %n
  %buffer = load ptr, ptr %item
  %data.field = getelementptr %buffer, ptr %buffer, i64 0, i32 3
  %data = load ptr, ptr %data.field
  store ptr %data, ptr %slot
  %n.next = add i64 %n, 1
  br label %test
done:
  ret ptr %slot
}

define ptr @handler(ptr %address) {
entry:
  %failure = alloca [3 x i64]
  %error = alloca %error
  %frame = load %frame, ptr %address
  %first = extractvalue %frame %frame, 1
  %plain = icmp eq ptr %first, null
  br i1 %plain, label %run, label %extended
extended:
  %kind.field = getelementptr %extension, ptr %first, i64 0, i32 1
  %kind = load i32, ptr %kind.field
  %asks = icmp eq i32 %kind, 1
  br i1 %asks, label %describe, label %run
describe:
  %metadata.field = getelementptr %extension, ptr %first, i64 0, i32 3
  %metadata = load ptr, ptr %metadata.field
  %version = getelementptr %metadata, ptr %metadata, i64 0, i32 1
  store %version { i64 24, ptr null, i32 0, i32 1 }, ptr %version
  %traits = getelementptr %metadata, ptr %metadata, i64 0, i32 2
  store i32 0, ptr %traits
  ret ptr null
run:
  %arguments = extractvalue %frame %frame, 5
  %results = extractvalue %frame %frame, 6
  %inputs = extractvalue %list %arguments, 2
  %outputs = extractvalue %list %results, 2
  %count = add i64 %inputs, %outputs
  %pointers = alloca ptr, i64 %count
  %rest = call ptr @append(ptr %pointers, %list %arguments)
  call ptr @append(ptr %rest, %list %results)
  %attributes = extractvalue %frame %frame, 7, 5
  %scalar = load ptr, ptr %attributes
  %value.field = getelementptr { i32, ptr }, ptr %scalar, i64 0, i32 1
  %value = load ptr, ptr %value.field
  %own = load ptr, ptr %value
  %record = getelementptr ptr, ptr %own, i64 1
  %status = call i64 @einsmith_run(ptr %record, ptr %pointers, ptr @einsmith_caller, ptr %failure)
  %fine = icmp eq i64 %status, 0
  br i1 %fine, label %done, label %fail
done:
  ret ptr null
fail:
  %describer = load ptr, ptr %own
  %message = call ptr %describer(i64 %status, ptr %failure)
  ; 3 is INVALID_ARGUMENT.
  %filled = insertvalue %error { i64 28, ptr null, ptr null, i32 3 }, ptr %message, 2
  store %error %filled, ptr %error
  %api = extractvalue %frame %frame, 2
  %create.field = getelementptr %api, ptr %api, i64 0, i32 4
  %create = load ptr, ptr %create.field
  %created = call ptr %create(ptr %error)
  ret ptr %created
}
