; How a thread waits for another. There may be more threads than cores, so no wait keeps its core for long.

; A kernel calls this often in a loop that may be waiting. It gives the time of the loop's first call, which is `since`
; unless that is 0. It gives 0 if the launch has been stopped.
;
; The loop may be doing real work, so the worker gives way more and more rarely as the loop goes on.
define i64 @qd_wait(ptr %worker, i64 %since) {
  %now = call i64 @now()
  %is_first = icmp eq i64 %since, 0
  br i1 %is_first, label %first, label %decide
first:
  ret i64 %now
decide:
  %waited = sub i64 %now, %since
  %is_long = icmp ugt i64 %waited, $pause_nanoseconds
  %part = udiv i64 %waited, 4
  %interval = call i64 @llvm.umin.i64(i64 %part, i64 $longest_sleep_nanoseconds)
  %gave_way_at = load i64, ptr %worker->gave_way_at
  %kept_on = sub i64 %now, %gave_way_at
  %is_time = icmp ugt i64 %kept_on, %interval
  %is_due = and i1 %is_long, %is_time
  br i1 %is_due, label %due, label %done
due:
  %launch = load ptr, ptr %worker->launch
  ; A worker that waits while all the others rest may be waiting for a later chunk, so it calls them back.
  %awake = call i64 @count_awake(ptr %launch)
  %is_alone = icmp eq i64 %awake, 1
  %recall = zext i1 %is_alone to i64
  atomicrmw add ptr %launch->recalls, i64 %recall monotonic
  %is_wanted = load atomic i8, ptr %launch->is_wanted monotonic, align 1
  ; A worker that holds the locks of all stripes must not park, since the others could then never finish or park.
  %has_all_stripes = load i1, ptr %worker->has_all_stripes
  %holds_up_another = icmp ne i8 %is_wanted, 0
  %parks = select i1 %has_all_stripes, i1 false, i1 %holds_up_another
  br i1 %parks, label %park, label %offer
park:
  %is_stopped = call i1 @await_turn(ptr %worker)
  %resumed_at = call i64 @now()
  store i64 %resumed_at, ptr %worker->gave_way_at
  br i1 %is_stopped, label %stopped, label %done
offer:
  call i32 @$offer_core()
  %back_at = call i64 @now()
  store i64 %back_at, ptr %worker->gave_way_at
  %away = sub i64 %back_at, %now
  %was_taken = icmp ugt i64 %away, $crowded_nanoseconds
  %loss = select i1 %was_taken, i64 %away, i64 0
  %lost = load i64, ptr %worker->time_lost
  %total = add i64 %lost, %loss
  store i64 %total, ptr %worker->time_lost
  br label %done
done:
  ret i64 %since
stopped:
  ret i64 0
}

; Where each chunk waits for the one before, threads that share a core would go on to change places at every chunk. So
; a worker that lost its core while it waited *rests* before it takes another chunk, when nobody is waiting for it.
; It rests long enough for the others to finish theirs, unless it is the last at work, the loop runs out of chunks, or
; another launch wants its turn.
define internal void @rest_if_crowded(ptr %worker) {
  %launch = load ptr, ptr %worker->launch
  %lost = load i64, ptr %worker->time_lost
  %is_crowded = icmp ne i64 %lost, 0
  br i1 %is_crowded, label %begin, label %done
begin:
  store i64 0, ptr %worker->time_lost
  %long = mul i64 %lost, $rest_factor
  %length = call i64 @llvm.umin.i64(i64 %long, i64 $longest_rest_nanoseconds)
  %since = call i64 @now()
  %recalls = load atomic i64, ptr %launch->recalls monotonic, align 8
  atomicrmw add ptr %launch->resting, i64 1 seq_cst
  %awake = call i64 @count_awake(ptr %launch)
  %is_last = icmp slt i64 %awake, 1
  br i1 %is_last, label %end, label %look
look:
  %range = getelementptr i8, ptr %launch->ranges, i64 0  ; The only one, since the chunks start in order.
  %next = load atomic i64, ptr %range->next monotonic, align 8
  %last = load i64, ptr %range->end
  %has_chunks = icmp slt i64 %next, %last
  %latest = load atomic i64, ptr %launch->recalls monotonic, align 8
  %is_unrecalled = icmp eq i64 %latest, %recalls
  %is_wanted = load atomic i8, ptr %launch->is_wanted monotonic, align 1
  %holds_up_nobody = icmp eq i8 %is_wanted, 0
  %is_spare = and i1 %is_unrecalled, %holds_up_nobody
  %now = call i64 @now()
  %rested = sub i64 %now, %since
  %is_early = icmp ult i64 %rested, %length
  %may_rest = and i1 %has_chunks, %is_spare
  %rests = and i1 %may_rest, %is_early
  br i1 %rests, label %rest, label %end
rest:
  call void @doze(i64 %lost)
  %is_stopped = call preserve_allcc i1 @qd_safepoint(ptr %worker)
  br i1 %is_stopped, label %end, label %look
end:
  atomicrmw sub ptr %launch->resting, i64 1 seq_cst
  br label %done
done:
  ret void
}

define internal i64 @count_awake(ptr %launch) {
  %workers = call i64 @count_workers(ptr %launch)
  %resting = load atomic i64, ptr %launch->resting seq_cst, align 8
  %awake = sub i64 %workers, %resting
  ret i64 %awake
}

; One step of a wait that began at `since`. A sleep is a small part of the wait so far, so it adds little to it.
define internal void @back_off(i64 %since) noinline {
  %is_spinning = call i1 @spin(i64 %since)
  br i1 %is_spinning, label %done, label %sleep
sleep:
  %now = call i64 @now()
  %waited = sub i64 %now, %since
  %part = udiv i64 %waited, 8
  call void @doze(i64 %part)
  br label %done
done:
  ret void
}

; Waits a moment, and says whether a thread that has been spinning since then should go on.
define internal i1 @spin(i64 %since) {
  pause
  %now = call i64 @now()
  %waited = sub i64 %now, %since
  %is_short = icmp ult i64 %waited, $pause_nanoseconds
  br i1 %is_short, label %done, label %offer
offer:
  call i32 @$offer_core()
  br label %done
done:
  %is_patient = icmp ult i64 %waited, $spin_nanoseconds
  ret i1 %is_patient
}

; It waits for a lock that nobody releases, since CPython has that on every system, and the C library has no sleep.
define internal void @doze(i64 %nanoseconds) noinline {
  %bed = call ptr @PyThread_allocate_lock()
  %failed = icmp eq ptr %bed, null
  br i1 %failed, label %done, label %sleep
sleep:
  %capped = call i64 @llvm.umin.i64(i64 %nanoseconds, i64 $longest_sleep_nanoseconds)
  %microseconds = udiv i64 %capped, 1000
  call i32 @PyThread_acquire_lock(ptr %bed, i32 1)
  call i32 @PyThread_acquire_lock_timed(ptr %bed, i64 %microseconds, i32 0)
  call void @PyThread_release_lock(ptr %bed)
  call void @PyThread_free_lock(ptr %bed)
  br label %done
done:
  ret void
}

; A lock is a byte. Those who wait only read it, so that they do not keep taking its cache line from the holder.
define internal void @lock(ptr %lock) {
  %was_held = atomicrmw xchg ptr %lock, i8 1 acquire
  %is_ours = icmp eq i8 %was_held, 0
  br i1 %is_ours, label %done, label %contended
contended:
  %since = call i64 @now()
  br label %retry
retry:
  call void @back_off(i64 %since)
  %seen = load atomic i8, ptr %lock monotonic, align 1
  %seems_free = icmp eq i8 %seen, 0
  br i1 %seems_free, label %take, label %retry
take:
  %still_held = atomicrmw xchg ptr %lock, i8 1 acquire
  %is_ours_now = icmp eq i8 %still_held, 0
  br i1 %is_ours_now, label %done, label %retry
done:
  ret void
}

define internal void @unlock(ptr %lock) {
  store atomic i8 0, ptr %lock release, align 1
  ret void
}

; In nanoseconds. If the clock is set back, an unsigned difference is huge, which only ends a wait early.
define internal i64 @now() {
  %time = alloca {i64, i64}
  call i32 @$get_time(ptr %time, i32 1)
  %seconds = load i64, ptr %time
  %rest = getelementptr i64, ptr %time, i64 1
  %low = load i32, ptr %rest  ; A `long` below a billion. On Windows the four bytes after these are padding.
  %nanoseconds = zext i32 %low to i64
  %whole = mul i64 %seconds, 1000000000
  %now = add i64 %whole, %nanoseconds
  ret i64 %now
}

declare i32 @$offer_core()
