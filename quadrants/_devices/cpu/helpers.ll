; The threads that help a launch. They spin for a moment after each job, and then sleep.
;
; `state` counts the helpers at work in its low bits, has the flags `open` and `asleep`, and above them numbers the job.
; Every helper changes it twice in a job, so idle ones do not watch it: each watches a flag in its own cache line.

@process = internal global [$process_bytes x i8] zeroinitializer, align 64

; Opens the launch's task to the helpers, unless another launch has them.
define internal void @recruit(ptr %launch) noinline {
entry:
  %was_busy = atomicrmw xchg ptr @process->is_busy, i8 1 acquire
  %is_ours = icmp eq i8 %was_busy, 0
  br i1 %is_ours, label %hire, label %done
hire:
  store i1 true, ptr %launch->has_pool
  %threads = load i64, ptr %launch->threads
  %wanted = sub i64 %threads, 1
  %helpers = call i64 @hire(i64 %wanted)
  store ptr %launch, ptr @process->launch
  store atomic i64 %helpers, ptr @process->wanted monotonic, align 8
  atomicrmw add ptr @process->state, i64 $next_job seq_cst
  br label %next
next:
  %which = phi i64 [0, %hire], [%following, %wake]
  %is_last = icmp eq i64 %which, %helpers
  br i1 %is_last, label %done, label %wake
wake:
  %helper = getelementptr [$helper_bytes x i8], ptr @process->helpers, i64 %which
  store atomic i8 1, ptr %helper->is_invited seq_cst, align 1
  call void @wake(ptr %helper)
  %following = add i64 %which, 1
  br label %next
done:
  ret void
}

; Starts the threads that are missing, and says how many of those wanted there are.
define internal i64 @hire(i64 %wanted) {
entry:
  br label %next
next:
  %started = load i64, ptr @process->started
  %is_enough = icmp uge i64 %started, %wanted
  br i1 %is_enough, label %enough, label %start
start:
  %gil = call i32 @PyGILState_Ensure()
  %helper = getelementptr [$helper_bytes x i8], ptr @process->helpers, i64 %started
  %number = add i64 %started, 1
  store i64 %number, ptr %helper->number
  %has_bed = call i1 @make_bed(ptr %helper->bed)
  %has_own = call i1 @make_bed(ptr @process->bed)
  %is_ready = and i1 %has_bed, %has_own
  br i1 %is_ready, label %spawn, label %tried
spawn:
  %identity = call $long @PyThread_start_new_thread(ptr @serve, ptr %helper)
  %runs = icmp ne $long %identity, -1
  br label %tried
tried:
  %is_hired = phi i1 [false, %start], [%runs, %spawn]
  call void @PyGILState_Release(i32 %gil)
  br i1 %is_hired, label %hired, label %short
hired:
  store i64 %number, ptr @process->started
  br label %next
enough:
  ret i64 %wanted
short:
  ret i64 %started
}

; A bed is a lock that is held, so that acquiring it sleeps until another thread releases it.
define internal i1 @make_bed(ptr %place) {
  %old = load ptr, ptr %place
  %is_made = icmp ne ptr %old, null
  br i1 %is_made, label %made, label %make
make:
  %bed = call ptr @PyThread_allocate_lock()
  %failed = icmp eq ptr %bed, null
  br i1 %failed, label %fail, label %hold
hold:
  call i32 @PyThread_acquire_lock(ptr %bed, i32 1)
  store ptr %bed, ptr %place
  br label %made
made:
  ret i1 true
fail:
  ret i1 false
}

define internal void @wake(ptr %helper) {
  %is_parked = load atomic i8, ptr %helper->is_parked seq_cst, align 1
  %may_sleep = icmp ne i8 %is_parked, 0
  br i1 %may_sleep, label %take, label %done
take:
  %was_parked = atomicrmw xchg ptr %helper->is_parked, i8 0 seq_cst
  %sleeps = icmp ne i8 %was_parked, 0
  br i1 %sleeps, label %release, label %done
release:
  %bed = load ptr, ptr %helper->bed
  call void @PyThread_release_lock(ptr %bed)
  br label %done
done:
  ret void
}

; Whether `state` is that of an open job that wants this helper, and is not the one that it did last.
define internal i1 @is_welcome(i64 %state, i64 %number, i64 %last_job) {
  %flag = and i64 %state, $open
  %is_open = icmp ne i64 %flag, 0
  %job = and i64 %state, -$job
  %is_new = icmp ne i64 %job, %last_job
  %wanted = load atomic i64, ptr @process->wanted monotonic, align 8
  %is_wanted = icmp ule i64 %number, %wanted
  %is_fresh = and i1 %is_open, %is_new
  %is_welcome = and i1 %is_fresh, %is_wanted
  ret i1 %is_welcome
}

; A helper's whole life.
define internal void @serve(ptr %helper) {
entry:
  %number = load i64, ptr %helper->number
  %last_job = alloca i64
  store i64 0, ptr %last_job
  br label %idle
idle:
  %since = call i64 @now()
  br label %look
look:
  %invitation = load atomic i8, ptr %helper->is_invited monotonic, align 1
  %is_invited = icmp ne i8 %invitation, 0
  br i1 %is_invited, label %answer, label %spin
spin:
  %is_patient = call i1 @spin(i64 %since)
  br i1 %is_patient, label %look, label %park
park:
  store atomic i8 1, ptr %helper->is_parked seq_cst, align 1
  %latest = load atomic i8, ptr %helper->is_invited seq_cst, align 1
  %just_missed = icmp ne i8 %latest, 0
  br i1 %just_missed, label %wake_self, label %sleep
wake_self:
  call void @wake(ptr %helper)
  br label %sleep
sleep:
  %bed = load ptr, ptr %helper->bed
  call i32 @PyThread_acquire_lock(ptr %bed, i32 1)
  br label %idle
answer:
  atomicrmw xchg ptr %helper->is_invited, i8 0 seq_cst
  %done_job = load i64, ptr %last_job
  %seen = load atomic i64, ptr @process->state seq_cst, align 8
  %seems_welcome = call i1 @is_welcome(i64 %seen, i64 %number, i64 %done_job)
  br i1 %seems_welcome, label %enter, label %idle
enter:
  ; It counts itself in and then looks again. Each compare-and-swap that won would make all the others' fail.
  %state = atomicrmw add ptr @process->state, i64 1 seq_cst
  %is_welcome = call i1 @is_welcome(i64 %state, i64 %number, i64 %done_job)
  br i1 %is_welcome, label %inside, label %leave
inside:
  %job = and i64 %state, -$job
  store i64 %job, ptr %last_job
  %launch = load ptr, ptr @process->launch
  ; With no chunk left, it would only clear its copies of arrays and merge them.
  %stocked = load atomic i64, ptr %launch->stocked monotonic, align 8
  %is_too_late = icmp eq i64 %stocked, 0
  br i1 %is_too_late, label %leave, label %work
work:
  call void @set_occupation(ptr %launch)
  call void @work(ptr %launch, i64 %number)
  call void @set_occupation(ptr null)
  br label %leave
leave:
  %before = atomicrmw sub ptr @process->state, i64 1 acq_rel
  %flags_and_count = urem i64 %before, $job
  %is_awaited = icmp eq i64 %flags_and_count, $asleep_for_one
  br i1 %is_awaited, label %last, label %idle
last:
  %must_report = call i1 @clear_asleep()
  br i1 %must_report, label %report, label %idle
report:
  %launchers_bed = load ptr, ptr @process->bed
  call void @PyThread_release_lock(ptr %launchers_bed)
  br label %idle
}

; Says whether the flag was set. Several helpers may each be the last to leave, but only one may wake the launcher.
define internal i1 @clear_asleep() {
  %state = atomicrmw and ptr @process->state, i64 $not_asleep acq_rel
  %flag = and i64 %state, $asleep
  %was_set = icmp ne i64 %flag, 0
  ret i1 %was_set
}

; Closes the job, and waits for the helpers that are in it.
define internal void @join(ptr %launch) noinline {
  atomicrmw sub ptr @process->state, i64 $open acq_rel
  %since = call i64 @now()
  br label %look
look:
  %state = load atomic i64, ptr @process->state acquire, align 8
  %working = urem i64 %state, $open
  %is_over = icmp eq i64 %working, 0
  br i1 %is_over, label %done, label %spin
spin:
  %is_patient = call i1 @spin(i64 %since)
  br i1 %is_patient, label %look, label %park
park:
  %latest = atomicrmw or ptr @process->state, i64 $asleep acq_rel
  %still_working = urem i64 %latest, $open
  %just_ended = icmp eq i64 %still_working, 0
  br i1 %just_ended, label %get_up, label %sleep
get_up:
  %is_unreported = call i1 @clear_asleep()
  br i1 %is_unreported, label %done, label %sleep
sleep:
  ; The report may be a late one from an earlier job, so the count is read again.
  %bed = load ptr, ptr @process->bed
  %outcome = call i32 @PyThread_acquire_lock_timed(ptr %bed, i64 $signal_microseconds, i32 0)
  %is_woken = icmp eq i32 %outcome, 1
  br i1 %is_woken, label %look, label %check
check:
  call void @check_signals(ptr %launch)
  br label %sleep
done:
  store atomic i8 0, ptr @process->is_busy release, align 1
  ret void
}

; For a forked child, to which only the thread that forked has come.
define void @forget_other_threads() {
  call void @llvm.memset.p0.i64(ptr @queue, i8 0, i64 $queue_bytes, i1 false)
  call void @llvm.memset.p0.i64(ptr @process, i8 0, i64 $process_bytes, i1 false)
  ret void
}
