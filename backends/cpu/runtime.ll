; The thread pool, and the way from Python into a kernel. runtime.py fills in the $names.
;
; Each worker has a state: 0 spinning, 1 offered the job, 2 working, 3 asleep on its lock.
; The caller offers the job to the workers and starts on it. Tasks are taken from one counter,
; so a worker that wakes late finds none left, and the caller never waits for one to wake.

%worker = type { i64, ptr, [112 x i8] }

@workers = global [$most_threads x %worker] zeroinitializer, align 128
@busy = global i64 0, align 128
@job = internal global { ptr, ptr, i64 } zeroinitializer, align 128
@next_task = internal global i64 0, align 128

declare i32 @PyThread_acquire_lock(ptr, i32)
declare void @PyThread_release_lock(ptr)
declare i32 @sched_yield()
$declarations

define internal void @take_tasks(i64 %thread) {
entry:
  %task = load ptr, ptr @job
  %context = load ptr, ptr getelementptr (i64, ptr @job, i64 1)
  %count = load i64, ptr getelementptr (i64, ptr @job, i64 2)
  br label %take
take:
  %n = atomicrmw add ptr @next_task, i64 1 monotonic
  %left = icmp slt i64 %n, %count
  br i1 %left, label %run, label %done
run:
  call void %task(ptr %context, i64 %n, i64 %thread)
  br label %take
done:
  ret void
}

; Spinning gives way now and then, in case the thread that it waits for has no core.
define internal void @relax(i64 %spins) {
entry:
  $pause
  %phase = and i64 %spins, 255
  %due = icmp eq i64 %phase, 255
  br i1 %due, label %yield, label %done
yield:
  call i32 @sched_yield()
  br label %done
done:
  ret void
}

define void @work(i64 %thread) {
entry:
  call i64 @flush_subnormals()
  %state = getelementptr %worker, ptr @workers, i64 %thread
  %lock.field = getelementptr %worker, ptr @workers, i64 %thread, i32 1
  %lock = load ptr, ptr %lock.field
  br label %spin
spin:
  %spins = phi i64 [0, %entry], [0, %run], [0, %sleep], [0, %tire], [%more, %wait]
  %seen = load atomic i64, ptr %state monotonic, align 8
  %offered = icmp eq i64 %seen, 1
  br i1 %offered, label %accept, label %wait
accept:
  %claim = cmpxchg ptr %state, i64 1, i64 2 acq_rel monotonic
  %claimed = extractvalue { i64, i1 } %claim, 1
  br i1 %claimed, label %run, label %wait
run:
  call void @take_tasks(i64 %thread)
  store atomic i64 0, ptr %state release, align 8
  br label %spin
wait:
  call void @relax(i64 %spins)
  %more = add i64 %spins, 1
  %patient = icmp slt i64 %more, $spins
  br i1 %patient, label %spin, label %tire
tire:
  %doze = cmpxchg ptr %state, i64 0, i64 3 acq_rel monotonic
  %dozing = extractvalue { i64, i1 } %doze, 1
  br i1 %dozing, label %sleep, label %spin
sleep:
  call i32 @PyThread_acquire_lock(ptr %lock, i32 1)
  br label %spin
}

; If another caller has the pool, this one runs its tasks alone, with the same results.
define void @einsmith_parallel(ptr %task, ptr %context, i64 %count, i64 %threads) {
entry:
  %team = call i64 @llvm.smin.i64(i64 %count, i64 %threads)
  %several = icmp sgt i64 %team, 1
  br i1 %several, label %reserve, label %alone
reserve:
  %reservation = cmpxchg ptr @busy, i64 0, i64 1 acquire monotonic
  %reserved = extractvalue { i64, i1 } %reservation, 1
  br i1 %reserved, label %post, label %alone
alone:
  %n = phi i64 [0, %entry], [0, %reserve], [%n.next, %alone.run]
  %left = icmp slt i64 %n, %count
  br i1 %left, label %alone.run, label %done
alone.run:
  call void %task(ptr %context, i64 %n, i64 0)
  %n.next = add i64 %n, 1
  br label %alone
post:
  store ptr %task, ptr @job
  store ptr %context, ptr getelementptr (i64, ptr @job, i64 1)
  store i64 %count, ptr getelementptr (i64, ptr @job, i64 2)
  store atomic i64 0, ptr @next_task monotonic, align 8
  br label %offer
offer:
  %w = phi i64 [1, %post], [%w.next, %offered]
  %state = getelementptr %worker, ptr @workers, i64 %w
  %was = atomicrmw xchg ptr %state, i64 1 acq_rel
  %asleep = icmp eq i64 %was, 3
  br i1 %asleep, label %wake, label %offered
wake:
  %lock.field = getelementptr %worker, ptr @workers, i64 %w, i32 1
  %lock = load ptr, ptr %lock.field
  call void @PyThread_release_lock(ptr %lock)
  br label %offered
offered:
  %w.next = add i64 %w, 1
  %offering = icmp slt i64 %w.next, %team
  br i1 %offering, label %offer, label %join
join:
  call void @take_tasks(i64 0)
  br label %withdraw
withdraw:
  %v = phi i64 [1, %join], [%v, %wait], [%v.next, %joined]
  %spins = phi i64 [0, %join], [%more, %wait], [0, %joined]
  %own = getelementptr %worker, ptr @workers, i64 %v
  %attempt = cmpxchg ptr %own, i64 1, i64 0 acq_rel acquire
  %now = extractvalue { i64, i1 } %attempt, 0
  %working = icmp eq i64 %now, 2
  br i1 %working, label %wait, label %joined
wait:
  call void @relax(i64 %spins)
  %more = add i64 %spins, 1
  br label %withdraw
joined:
  %v.next = add i64 %v, 1
  %joining = icmp slt i64 %v.next, %team
  br i1 %joining, label %withdraw, label %release
release:
  store atomic i64 0, ptr @busy release, align 8
  br label %done
done:
  ret void
}

; Takes the data pointers from a tuple of NumPy arrays, which the caller keeps alive.
define i64 @launch(ptr %kernel, ptr %tuple, ptr %parameters, ptr %failure, i64 %threads) {
entry:
  %count.field = getelementptr i8, ptr %tuple, i64 $object_bytes
  %count = load i64, ptr %count.field
  %items = getelementptr i8, ptr %tuple, i64 $tuple_bytes
  %pointers = alloca ptr, i64 %count
  br label %unwrap
unwrap:
  %n = phi i64 [0, %entry], [%n.next, %unwrap]
  %item = getelementptr ptr, ptr %items, i64 %n
  %array = load ptr, ptr %item
  %data.field = getelementptr i8, ptr %array, i64 $object_bytes
  %data = load ptr, ptr %data.field
  %slot = getelementptr ptr, ptr %pointers, i64 %n
  store ptr %data, ptr %slot
  %n.next = add i64 %n, 1
  %left = icmp slt i64 %n.next, %count
  br i1 %left, label %unwrap, label %run
run:
  %mode = call i64 @flush_subnormals()
  %status = call i64 %kernel(ptr %pointers, ptr %parameters, ptr %failure, i64 %threads)
  call void @set_float_mode(i64 %mode)
  ret i64 %status
}

; Gives the mode that it replaces.
define internal i64 @flush_subnormals() {
  %mode = call i64 @float_mode()
  %flushing = or i64 %mode, $flush_bits
  call void @set_float_mode(i64 %flushing)
  ret i64 %mode
}
