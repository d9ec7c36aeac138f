; Launches that would spoil each other's atomics take turns.
;
; Two launches *conflict* if both write some bytes, and one of them does atomics there as plain updates. Every launch
; stands in one queue, and runs once no earlier one conflicts with it. Until then it is *behind*.
;
; The earlier launch may itself be waiting, in a loop, for what the later one will write. So the later one marks it as
; *wanted*. Each of its workers then *parks* at its next `qd_wait`, where it is in the midst of no update, and when all
; have, the launch goes to the end of the queue. The queue's lock guards the fields of a launch that this file uses.

@queue = internal global [$queue_bytes x i8] zeroinitializer, align 64

; A nested launch comes from a signal handler or a `print` in another one, which cannot end first. So it never waits.
define internal void @arrive(ptr %launch, i1 %is_nested) {
  store i1 false, ptr %launch->has_spans
  store i64 0, ptr %launch->parked
  store i64 0, ptr %launch->turn
  call void @lock(ptr @queue->lock)
  call void @append(ptr %launch)
  %first = load ptr, ptr @queue->first
  %is_first = icmp eq ptr %first, %launch
  %may_run = or i1 %is_first, %is_nested
  %is_behind = select i1 %may_run, i8 0, i8 1
  store atomic i8 %is_behind, ptr %launch->is_behind monotonic, align 1
  store atomic i8 %is_behind, ptr %launch->is_wanted monotonic, align 1
  call void @unlock(ptr @queue->lock)
  ret void
}

define internal void @depart(ptr %launch) {
  call void @lock(ptr @queue->lock)
  call void @remove(ptr %launch)
  call void @unlock(ptr @queue->lock)
  ret void
}

; Parks a worker until its launch's next turn. It says whether the launch has been stopped instead.
define internal i1 @await_turn(ptr %worker) noinline {
  %launch = load ptr, ptr %worker->launch
  %since = call i64 @now()
  call void @lock(ptr @queue->lock)
  %is_wanted = load i8, ptr %launch->is_wanted
  %must_park = icmp ne i8 %is_wanted, 0
  br i1 %must_park, label %park, label %go_on
park:
  %turn = load i64, ptr %launch->turn
  %others = load i64, ptr %launch->parked
  %parked = add i64 %others, 1
  store i64 %parked, ptr %launch->parked
  br label %try
try:
  %has_begun = call i1 @begin_turn(ptr %launch)
  br i1 %has_begun, label %go_on, label %wait
wait:
  call void @unlock(ptr @queue->lock)
  call void @back_off(i64 %since)
  %is_stopped = call preserve_allcc i1 @qd_safepoint(ptr %worker)
  br i1 %is_stopped, label %stopped, label %look
look:
  call void @lock(ptr @queue->lock)
  %latest = load i64, ptr %launch->turn
  %is_same_turn = icmp eq i64 %latest, %turn
  br i1 %is_same_turn, label %try, label %go_on
go_on:
  call void @unlock(ptr @queue->lock)
  ret i1 false
stopped:
  ret i1 true
}

; Sends a launch whose workers have all parked to the end of the queue, and begins its next turn if nothing is in the way.
define internal i1 @begin_turn(ptr %launch) {
  ; The flag is set before the workers are counted, so a helper that joins later sees it, and parks.
  %was_behind = atomicrmw xchg ptr %launch->is_behind, i8 1 seq_cst
  %has_moved = icmp ne i8 %was_behind, 0
  br i1 %has_moved, label %look, label %count
count:
  %workers = call i64 @count_workers(ptr %launch)
  %parked = load i64, ptr %launch->parked
  %are_all_parked = icmp eq i64 %parked, %workers
  br i1 %are_all_parked, label %move, label %too_soon
too_soon:
  store atomic i8 0, ptr %launch->is_behind monotonic, align 1
  ret i1 false
move:
  call void @remove(ptr %launch)
  call void @append(ptr %launch)
  br label %look
look:
  %is_held_up = call i1 @is_held_up(ptr %launch)
  br i1 %is_held_up, label %not_yet, label %begin
not_yet:
  ret i1 false
begin:
  %turn = load i64, ptr %launch->turn
  %next_turn = add i64 %turn, 1
  store i64 %next_turn, ptr %launch->turn
  store i64 0, ptr %launch->parked
  store atomic i8 0, ptr %launch->is_wanted monotonic, align 1
  store atomic i8 0, ptr %launch->is_behind release, align 1
  ret i1 true
}

; Those that are in the launch's current task, parked or not.
define internal i64 @count_workers(ptr %launch) {
  %is_working = load atomic i8, ptr %launch->is_working acquire, align 1
  %launcher = zext i8 %is_working to i64
  %state = load atomic i64, ptr @process->state seq_cst, align 8
  %working = urem i64 %state, $open
  %has_pool = load i1, ptr %launch->has_pool
  %helpers = select i1 %has_pool, i64 %working, i64 0
  %workers = add i64 %launcher, %helpers
  ret i64 %workers
}

; ---------------------------------------------------------------- the queue

; The pointer in the queue that points to `wanted`, or else the null one at its end.
define internal ptr @link_to(ptr %wanted) {
entry:
  %head = getelementptr i8, ptr @queue->first, i64 0
  br label %look
look:
  %link = phi ptr [%head, %entry], [%following, %next]
  %launch = load ptr, ptr %link
  %is_found = icmp eq ptr %launch, %wanted
  %is_end = icmp eq ptr %launch, null
  %is_over = or i1 %is_found, %is_end
  br i1 %is_over, label %done, label %next
next:
  %following = getelementptr i8, ptr %launch->later, i64 0
  br label %look
done:
  ret ptr %link
}

define internal void @append(ptr %launch) {
  store ptr null, ptr %launch->later
  %link = call ptr @link_to(ptr null)
  store ptr %launch, ptr %link
  ret void
}

; The launch is missing if the process forked while it ran.
define internal void @remove(ptr %launch) {
  %link = call ptr @link_to(ptr %launch)
  %found = load ptr, ptr %link
  %is_missing = icmp eq ptr %found, null
  %later = load ptr, ptr %launch->later
  %successor = select i1 %is_missing, ptr null, ptr %later
  store ptr %successor, ptr %link
  ret void
}

; Whether an earlier launch conflicts with this one. The first that does is marked as wanted.
define internal i1 @is_held_up(ptr %launch) {
entry:
  %first = load ptr, ptr @queue->first
  br label %look
look:
  %earlier = phi ptr [%first, %entry], [%following, %compare]
  %is_itself = icmp eq ptr %earlier, %launch
  %is_end = icmp eq ptr %earlier, null
  %is_over = or i1 %is_itself, %is_end
  br i1 %is_over, label %no, label %compare
compare:
  %following = load ptr, ptr %earlier->later
  %conflicts = call i1 @conflict(ptr %earlier, ptr %launch)
  br i1 %conflicts, label %yes, label %look
yes:
  store atomic i8 1, ptr %earlier->is_wanted monotonic, align 1
  ret i1 true
no:
  ret i1 false
}

; ---------------------------------------------------------------- the bytes that a launch writes

define internal i1 @conflict(ptr %earlier, ptr %launch) {
entry:
  %count = call i64 @measure(ptr %launch)
  %other_count = call i64 @measure(ptr %earlier)
  %spans = load ptr, ptr %launch->spans
  %others = load ptr, ptr %earlier->spans
  br label %next_span
next_span:
  %n = phi i64 [0, %entry], [%following_span, %next_other]
  %span = getelementptr [$span_bytes x i8], ptr %spans, i64 %n
  %following_span = add i64 %n, 1
  %is_end = icmp eq i64 %n, %count
  br i1 %is_end, label %no, label %next_other
next_other:
  %m = phi i64 [0, %next_span], [%following_other, %compare]
  %other = getelementptr [$span_bytes x i8], ptr %others, i64 %m
  %following_other = add i64 %m, 1
  %is_compared = icmp eq i64 %m, %other_count
  br i1 %is_compared, label %next_span, label %compare
compare:
  %begin = load i64, ptr %span->begin
  %end = load i64, ptr %span->end
  %is_plain = load i1, ptr %span->is_plain
  %other_begin = load i64, ptr %other->begin
  %other_end = load i64, ptr %other->end
  %other_is_plain = load i1, ptr %other->is_plain
  %later_begin = call i64 @llvm.umax.i64(i64 %begin, i64 %other_begin)
  %earlier_end = call i64 @llvm.umin.i64(i64 %end, i64 %other_end)
  %meet = icmp ult i64 %later_begin, %earlier_end
  %matters = or i1 %is_plain, %other_is_plain
  %conflicts = and i1 %meet, %matters
  br i1 %conflicts, label %yes, label %next_other
yes:
  ret i1 true
no:
  ret i1 false
}

; Fills in a span for each array that the launch writes, and says how many there are. A launch that is alone never does.
define internal i64 @measure(ptr %launch) noinline {
entry:
  %facts = load ptr, ptr %launch->facts
  %count = load i64, ptr %facts->written
  %spans = load ptr, ptr %launch->spans
  %arguments = load ptr, ptr %launch->arguments
  %arrays = load ptr, ptr %facts->arrays
  %has_spans = load i1, ptr %launch->has_spans
  br i1 %has_spans, label %done, label %next
next:
  %n = phi i64 [0, %entry], [%following, %fill]
  %is_end = icmp eq i64 %n, %count
  br i1 %is_end, label %done, label %fill
fill:
  %array = getelementptr [$array_bytes x i8], ptr %arrays, i64 %n
  %span = getelementptr [$span_bytes x i8], ptr %spans, i64 %n
  call void @measure_array(ptr %array, ptr %arguments, ptr %span)
  %following = add i64 %n, 1
  br label %next
done:
  store i1 true, ptr %launch->has_spans
  ret i64 %count
}

define internal void @measure_array(ptr %array, ptr %arguments, ptr %span) {
entry:
  %flag = load i64, ptr %array->is_plain
  %is_plain = icmp ne i64 %flag, 0
  store i1 %is_plain, ptr %span->is_plain
  %address = call i64 @word(ptr %arguments, ptr %array->address_word, i64 0)
  %before = load i64, ptr %array->begin
  %after = load i64, ptr %array->end
  %first_begin = add i64 %address, %before
  %first_end = add i64 %address, %after
  %itemsize = load i64, ptr %array->itemsize
  %rank = load i64, ptr %array->rank
  %stride_word = load i64, ptr %array->first_stride_word
  %is_packed = icmp eq i64 %stride_word, 0
  br label %next
next:
  %axes_left = phi i64 [%rank, %entry], [%axis, %widen]
  %packed_stride = phi i64 [1, %entry], [%outer_stride, %widen]
  %begin = phi i64 [%first_begin, %entry], [%lower, %widen]
  %end = phi i64 [%first_end, %entry], [%higher, %widen]
  %is_end = icmp eq i64 %axes_left, 0
  br i1 %is_end, label %done, label %widen
widen:
  %axis = sub i64 %axes_left, 1
  %extent = call i64 @word(ptr %arguments, ptr %array->first_extent_word, i64 %axis)
  %given_stride = call i64 @word(ptr %arguments, ptr %array->first_stride_word, i64 %axis)
  %stride = select i1 %is_packed, i64 %packed_stride, i64 %given_stride
  %outer_stride = mul i64 %packed_stride, %extent
  %last = call i64 @llvm.usub.sat.i64(i64 %extent, i64 1)
  %cells = mul i64 %last, %stride
  %reach = mul i64 %cells, %itemsize
  %back = call i64 @llvm.smin.i64(i64 %reach, i64 0)
  %forth = call i64 @llvm.smax.i64(i64 %reach, i64 0)
  %lower = add i64 %begin, %back
  %higher = add i64 %end, %forth
  br label %next, !llvm.loop !0
done:
  store i64 %begin, ptr %span->begin
  store i64 %end, ptr %span->end
  ret void
}

; The word of the argument pack that lies `offset` words after the one whose number is at `%place`.
define internal i64 @word(ptr %arguments, ptr %place, i64 %offset) {
  %first = load i64, ptr %place
  %number = add i64 %first, %offset
  %cell = getelementptr i64, ptr %arguments, i64 %number
  %word = load i64, ptr %cell
  ret i64 %word
}
