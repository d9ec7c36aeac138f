; Runs the steps of a program's schedule, and the tasks that other tasks call. facts.py describes the tables.

define internal void @run_schedule(ptr %launch) {
entry:
  %facts = load ptr, ptr %launch->facts
  %steps = load ptr, ptr %facts->steps
  %count = load i64, ptr %facts->step_count
  %scratch = call ptr @scratch_of(ptr %launch)
  %flags = call ptr @bound_flag(ptr %launch, i64 0)
  %task_count = load i64, ptr %facts->task_count
  call void @llvm.memset.p0.i64(ptr %flags, i8 0, i64 %task_count, i1 false)
  br label %next
next:
  %number = phi i64 [0, %entry], [%following, %run], [%chosen, %repeat]
  %has_ended = call i1 @has_ended(ptr %launch)
  %is_last = icmp eq i64 %number, %count
  %is_over = or i1 %has_ended, %is_last
  br i1 %is_over, label %over, label %choose
choose:
  %step = getelementptr [$step_bytes x i8], ptr %steps, i64 %number
  %following = add i64 %number, 1
  %task = load i64, ptr %step->task
  %is_task = icmp sge i64 %task, 0
  br i1 %is_task, label %run, label %repeat
run:
  call void @run_task(ptr %launch, i64 %task)
  br label %next
repeat:
  call void @check_signals_if_due(ptr %launch)
  %offset = load i64, ptr %step->flag_offset
  %place = getelementptr i8, ptr %scratch, i64 %offset
  %flag = load i8, ptr %place
  %is_set = icmp ne i8 %flag, 0
  %earlier = load i64, ptr %step->earlier_step
  %chosen = select i1 %is_set, i64 %following, i64 %earlier
  br label %next
over:
  ret void
}

define internal void @run_task(ptr %launch, i64 %number) {
  %task = call ptr @task_row(ptr %launch, i64 %number)
  %function = load ptr, ptr %task->function
  %words = call ptr @words_of(ptr %launch, i64 %number)
  store ptr %function, ptr %launch->function
  store ptr %words, ptr %launch->words
  store i64 1, ptr %launch->threads
  store i1 false, ptr %launch->has_pool
  store atomic i8 1, ptr %launch->is_working release, align 1
  call void @work(ptr %launch, i64 0)
  store atomic i8 0, ptr %launch->is_working release, align 1
  %has_pool = load i1, ptr %launch->has_pool
  br i1 %has_pool, label %join, label %done
join:
  call void @join(ptr %launch)
  br label %done
done:
  ret void
}

; Calls a task from a serial one, and says whether the launch has ended. The host loads the task at its first call.
define i1 @qd_call(ptr %worker, i64 %number, ptr %frame) {
  %record = alloca i64
  %launch = load ptr, ptr %worker->launch
  %task = call ptr @task_row(ptr %launch, i64 %number)
  %known = load atomic ptr, ptr %task->function acquire, align 8
  %is_missing = icmp eq ptr %known, null
  br i1 %is_missing, label %load, label %run
load:
  %complement = xor i64 %number, -1
  store i64 %complement, ptr %record
  %is_stopped = call i1 @qd_tell_host(ptr %worker, ptr %record, i64 8)
  br i1 %is_stopped, label %done, label %run
run:
  %function = load ptr, ptr %task->function
  %words = call ptr @words_of(ptr %launch, i64 %number)
  call void %function(ptr %words, ptr %worker, ptr %frame)
  br label %done
done:
  %has_ended = call i1 @has_ended(ptr %launch)
  ret i1 %has_ended
}

; Whether the launch has been stopped, or a check has failed. Scratch memory begins with the status.
define internal i1 @has_ended(ptr %launch) alwaysinline {
  %stopped = load atomic i64, ptr %launch->stopped acquire, align 8
  %scratch = call ptr @scratch_of(ptr %launch)
  %status = load i32, ptr %scratch
  %is_stopped = icmp ne i64 %stopped, 0
  %has_failed = icmp ne i32 %status, 0
  %has_ended = or i1 %is_stopped, %has_failed
  ret i1 %has_ended
}

; A task's words, which are filled in when a launch first needs them.
define internal ptr @words_of(ptr %launch, i64 %number) alwaysinline {
  %task = call ptr @task_row(ptr %launch, i64 %number)
  %scratch = call ptr @scratch_of(ptr %launch)
  %offset = load i64, ptr %task->words_offset
  %words = getelementptr i8, ptr %scratch, i64 %offset
  %flag = call ptr @bound_flag(ptr %launch, i64 %number)
  %is_bound = load i1, ptr %flag
  br i1 %is_bound, label %done, label %bind
bind:
  store i1 true, ptr %flag
  call void @bind(ptr %launch, ptr %task, ptr %words)
  br label %done
done:
  ret ptr %words
}

; Each word is a constant, plus a word of the argument pack unless the number of that word is negative.
define internal void @bind(ptr %launch, ptr %task, ptr %words) noinline optsize {
entry:
  %arguments = load ptr, ptr %launch->arguments
  %bindings = load ptr, ptr %task->bindings
  %count = load i64, ptr %task->word_count
  br label %next
next:
  %n = phi i64 [0, %entry], [%following, %next]
  %first = getelementptr [2 x i64], ptr %bindings, i64 %n, i64 0
  %second = getelementptr [2 x i64], ptr %bindings, i64 %n, i64 1
  %number = load i64, ptr %first
  %constant = load i64, ptr %second
  %is_constant = icmp slt i64 %number, 0
  %index = select i1 %is_constant, i64 0, i64 %number
  %source = getelementptr i64, ptr %arguments, i64 %index
  %given = load i64, ptr %source
  %base = select i1 %is_constant, i64 0, i64 %given
  %word = add i64 %base, %constant
  %place = getelementptr i64, ptr %words, i64 %n
  store i64 %word, ptr %place
  %following = add i64 %n, 1
  %is_end = icmp eq i64 %following, %count
  br i1 %is_end, label %done, label %next
done:
  ret void
}

define internal ptr @task_row(ptr %launch, i64 %number) alwaysinline {
  %facts = load ptr, ptr %launch->facts
  %tasks = load ptr, ptr %facts->tasks
  %row = getelementptr [$task_bytes x i8], ptr %tasks, i64 %number
  ret ptr %row
}

define internal ptr @bound_flag(ptr %launch, i64 %number) alwaysinline {
  %facts = load ptr, ptr %launch->facts
  %first = load i64, ptr %facts->bound_offset
  %offset = add i64 %first, %number
  %scratch = call ptr @scratch_of(ptr %launch)
  %flag = getelementptr i8, ptr %scratch, i64 %offset
  ret ptr %flag
}

define internal ptr @scratch_of(ptr %launch) alwaysinline {
  %arguments = load ptr, ptr %launch->arguments
  %word = getelementptr i64, ptr %arguments, i64 $scratch_word
  %scratch = load ptr, ptr %word
  ret ptr %scratch
}
