; A launch from its start to its end, and its calls into Python. pool.py explains the notation.
;
; The launching thread is worker 0. It runs each task, and a task that forks may *recruit* helpers, which run the same
; function. They are welcome until worker 0 runs out of chunks, so nobody ever waits for a thread to wake.

@main_thread = global i64 0  ; Where `long` is narrower, its low bytes come first.

; The key of a thread-local pointer: the launch that the thread works for, or `@in_python` while that calls Python.
@occupation = global ptr null
@in_python = internal global i8 0

define i32 @qd_launch(ptr %arguments) {
  %program = getelementptr i64, ptr %arguments, i64 $program_word
  %facts = load ptr, ptr %program
  %launch = alloca [$launch_bytes x i8], align 64
  %written = load i64, ptr %facts->written
  %spans = alloca [$span_bytes x i8], i64 %written, align 8
  store ptr %arguments, ptr %launch->arguments
  store i64 0, ptr %launch->stopped
  store i64 0, ptr %launch->checked_at
  store i64 0, ptr %launch->resting
  store i64 0, ptr %launch->recalls
  store ptr %facts, ptr %launch->facts
  store ptr %spans, ptr %launch->spans
  %thread = call ptr @PyEval_SaveThread()
  %outer = call ptr @get_occupation()
  call void @set_occupation(ptr %launch)
  %is_nested = icmp ne ptr %outer, null
  call void @arrive(ptr %launch, i1 %is_nested)
  call void @run_schedule(ptr %launch)
  %stopped = load atomic i64, ptr %launch->stopped acquire, align 8
  call void @depart(ptr %launch)
  call void @set_occupation(ptr %outer)
  call void @PyEval_RestoreThread(ptr %thread)
  switch i64 %stopped, label %done [i64 $raised, label %raise  i64 $no_memory, label %no_memory]
done:
  ret i32 0
raise:
  %type = load ptr, ptr %launch->error_type
  %value = load ptr, ptr %launch->error_value
  %traceback = load ptr, ptr %launch->error_traceback
  call void @PyErr_Restore(ptr %type, ptr %value, ptr %traceback)
  ret i32 -1
no_memory:
  %class = load ptr, ptr @PyExc_MemoryError
  call void @PyErr_SetString(ptr %class, ptr @no_memory)
  ret i32 -1
}

@no_memory = private constant [53 x i8] c"no memory is left for the kernel's per-thread arrays\00"

define internal ptr @get_occupation() {
  %key = load ptr, ptr @occupation
  %current = call ptr @PyThread_tss_get(ptr %key)
  ret ptr %current
}

define internal void @set_occupation(ptr %new) {
  %key = load ptr, ptr @occupation
  call i32 @PyThread_tss_set(ptr %key, ptr %new)
  ret void
}

; Runs the current task in this thread, and frees what it allocated.
define internal void @work(ptr %launch, i64 %number) {
entry:
  %worker = alloca [$worker_bytes x i8], align 8
  call void @llvm.memset.p0.i64(ptr %worker, i8 0, i64 $worker_bytes, i1 false)
  store ptr %launch, ptr %worker->launch
  store i64 %number, ptr %worker->number
  %is_behind = load atomic i8, ptr %launch->is_behind seq_cst, align 1
  %must_wait = icmp ne i8 %is_behind, 0
  br i1 %must_wait, label %wait, label %run
wait:
  %is_stopped = call i1 @await_turn(ptr %worker)
  br i1 %is_stopped, label %done, label %run
run:
  %function = load ptr, ptr %launch->function
  %words = load ptr, ptr %launch->words
  call void %function(ptr %words, ptr %worker, ptr null)
  call void @release_all_stripes(ptr %worker)
  %newest = load ptr, ptr %worker->blocks
  br label %next
next:
  %block = phi ptr [%newest, %run], [%older, %free]
  %is_end = icmp eq ptr %block, null
  br i1 %is_end, label %done, label %free
free:
  %older = load ptr, ptr %block
  call void @free(ptr %block)
  br label %next
done:
  ret void
}

; Memory that a worker cannot do without. If there is none, the result is null, and the worker ends before it has
; claimed any iteration. The launch goes on without a helper, but it stops without worker 0.
define ptr @qd_allocate(ptr %worker, i64 %size) {
  %memory = call ptr @allocate(ptr %worker, i64 %size)
  %failed = icmp eq ptr %memory, null
  %number = load i64, ptr %worker->number
  %is_launcher = icmp eq i64 %number, 0
  %is_fatal = and i1 %failed, %is_launcher
  br i1 %is_fatal, label %stop, label %done
stop:
  %launch = load ptr, ptr %worker->launch
  cmpxchg ptr %launch->stopped, i64 0, i64 $no_memory seq_cst seq_cst
  br label %done
done:
  ret ptr %memory
}

; Aligned to a cache line, with a margin on each side, and freed when the worker has done the task. Null if there is no
; memory.
define internal ptr @allocate(ptr %worker, i64 %size) {
  %part = udiv i64 %size, 16
  %margin = add i64 %part, $least_margin
  %margins = mul i64 %margin, 2
  %padded = add i64 %size, %margins
  %block = call ptr @malloc(i64 %padded)
  %failed = icmp eq ptr %block, null
  br i1 %failed, label %fail, label %link
link:
  %older = load ptr, ptr %worker->blocks
  store ptr %older, ptr %block
  store ptr %block, ptr %worker->blocks
  %inside = getelementptr i8, ptr %block, i64 %margin
  %aligned = call ptr @llvm.ptrmask.p0.i64(ptr %inside, i64 -64)
  ret ptr %aligned
fail:
  ret ptr null
}

; ---------------------------------------------------------------- calls into Python

; Long loops call this every so often. It says whether the launch has been stopped, and leaves the loop's
; registers as they are.
define preserve_allcc i1 @qd_safepoint(ptr %worker) noinline $keeping_vectors {
  %launch = load ptr, ptr %worker->launch
  %number = load i64, ptr %worker->number
  %is_helper = icmp ne i64 %number, 0
  br i1 %is_helper, label %done, label %launcher
launcher:
  %threads = load i64, ptr %launch->threads
  %has_pool = load i1, ptr %launch->has_pool
  %is_alone = icmp eq i64 %threads, 1
  %is_settled = or i1 %is_alone, %has_pool
  br i1 %is_settled, label %time, label %recruit
recruit:
  call void @recruit(ptr %launch)
  br label %time
time:
  call void @check_signals_if_due(ptr %launch)
  br label %done
done:
  %stopped = load atomic i64, ptr %launch->stopped monotonic, align 8
  %is_stopped = icmp ne i64 %stopped, 0
  ret i1 %is_stopped
}

define internal void @check_signals_if_due(ptr %launch) {
  %now = call i64 @now()
  %checked_at = load i64, ptr %launch->checked_at
  %waited = sub i64 %now, %checked_at
  %is_due = icmp ugt i64 %waited, $signal_nanoseconds
  br i1 %is_due, label %due, label %done
due:
  store i64 %now, ptr %launch->checked_at
  %is_first = icmp eq i64 %checked_at, 0
  br i1 %is_first, label %done, label %check
check:
  call void @check_signals(ptr %launch)
  br label %done
done:
  ret void
}

; Python handles signals in its main thread alone, so no other thread need wait for the GIL.
define internal void @check_signals(ptr %launch) noinline {
  %thread = call $long @PyThread_get_thread_ident()
  %main_thread = load $long, ptr @main_thread
  %is_main = icmp eq $long %thread, %main_thread
  br i1 %is_main, label %check, label %done
check:
  %gil = call i32 @PyGILState_Ensure()
  call void @set_occupation(ptr @in_python)
  call i32 @PyErr_CheckSignals()
  call void @catch(ptr %launch)
  call void @set_occupation(ptr %launch)
  call void @PyGILState_Release(i32 %gil)
  br label %done
done:
  ret void
}

; Hands a record, as bytes, to the Python callable in the host word. Says whether the launch has been stopped.
define i1 @qd_tell_host(ptr %worker, ptr %record, i64 %size) {
  %launch = load ptr, ptr %worker->launch
  %arguments = load ptr, ptr %launch->arguments
  %word = getelementptr i64, ptr %arguments, i64 $host_word
  %host = load ptr, ptr %word
  %gil = call i32 @PyGILState_Ensure()
  call void @set_occupation(ptr @in_python)
  %bytes = call ptr @PyBytes_FromStringAndSize(ptr %record, i64 %size)
  %failed = icmp eq ptr %bytes, null
  br i1 %failed, label %done, label %write
write:
  %result = call ptr (ptr, ...) @PyObject_CallFunctionObjArgs(ptr %host, ptr %bytes, ptr null)
  call void @Py_DecRef(ptr %result)
  call void @Py_DecRef(ptr %bytes)
  br label %done
done:
  call void @catch(ptr %launch)
  call void @set_occupation(ptr %launch)
  call void @PyGILState_Release(i32 %gil)
  %stopped = load atomic i64, ptr %launch->stopped monotonic, align 8
  %is_stopped = icmp ne i64 %stopped, 0
  ret i1 %is_stopped
}

; If Python has an exception set, the launch stops, and raises the first of them at its end. Needs the GIL.
define internal void @catch(ptr %launch) noinline {
  %error = call ptr @PyErr_Occurred()
  %is_clear = icmp eq ptr %error, null
  br i1 %is_clear, label %done, label %stop
stop:
  %attempt = cmpxchg ptr %launch->stopped, i64 0, i64 $raised seq_cst seq_cst
  %is_first = extractvalue {i64, i1} %attempt, 1
  br i1 %is_first, label %keep, label %drop
keep:
  call void @PyErr_Fetch(ptr %launch->error_type, ptr %launch->error_value, ptr %launch->error_traceback)
  br label %done
drop:
  call void @PyErr_Clear()
  br label %done
done:
  ret void
}

@PyExc_MemoryError = external global ptr
declare ptr @PyBytes_FromStringAndSize(ptr, i64)
declare i32 @PyErr_CheckSignals()
declare void @PyErr_Clear()
declare void @PyErr_Fetch(ptr, ptr, ptr)
declare ptr @PyErr_Occurred()
declare void @PyErr_Restore(ptr, ptr, ptr)
declare void @PyErr_SetString(ptr, ptr)
declare void @PyEval_RestoreThread(ptr)
declare ptr @PyEval_SaveThread()
declare i32 @PyGILState_Ensure()
declare void @PyGILState_Release(i32)
declare ptr @PyObject_CallFunctionObjArgs(ptr, ...)
declare i32 @PyThread_acquire_lock(ptr, i32)
declare i32 @PyThread_acquire_lock_timed(ptr, i64, i32)
declare ptr @PyThread_allocate_lock()
declare void @PyThread_free_lock(ptr)
declare $long @PyThread_get_thread_ident()
declare void @PyThread_release_lock(ptr)
declare $long @PyThread_start_new_thread(ptr, ptr)
declare ptr @PyThread_tss_get(ptr)
declare i32 @PyThread_tss_set(ptr, ptr)
declare void @Py_DecRef(ptr)
declare void @free(ptr)
declare ptr @malloc(i64)
declare i32 @$get_time(ptr, i32)
