; How the iterations of a parallel loop are dealt out.

@threads = global i64 1

; Every worker calls this, and worker 0 decides how many threads the loop is worth. A cost of 0 is an unknown one.
define i64 @qd_fork(ptr %worker, i64 %iterations, i64 %grain, i64 %cost, i64 %longest, i64 %limit, i1 %is_ordered) {
  %launch = load ptr, ptr %worker->launch
  %number = load i64, ptr %worker->number
  %is_helper = icmp ne i64 %number, 0
  br i1 %is_helper, label %done, label %estimate
estimate:
  %total = call i64 @llvm.umin.i64(i64 %iterations, i64 $most_iterations)
  store i64 %total, ptr %launch->chunk_size
  store i64 %total, ptr %launch->iterations
  store i64 %longest, ptr %launch->longest
  %grains = call i64 @divide_up(i64 %total, i64 %grain)
  %capped = call i64 @llvm.umin.i64(i64 %grains, i64 4294967296)
  %work = mul i64 %capped, %cost
  %shares = udiv i64 %work, $share
  %is_unknown = icmp eq i64 %cost, 0
  %worth = select i1 %is_unknown, i64 %total, i64 %shares
  %available = load atomic i64, ptr @threads monotonic, align 8
  %allowed = call i64 @llvm.umin.i64(i64 %available, i64 %limit)
  %threads = call i64 @llvm.umin.i64(i64 %allowed, i64 %worth)
  %is_alone = icmp ule i64 %threads, 1
  br i1 %is_alone, label %done, label %divide
divide:
  ; Small chunks even out the load. Only a loop with too few grains for its threads has them split.
  %per_thread = select i1 %is_unknown, i64 64, i64 16
  %most_chunks = mul i64 %threads, %per_thread
  %spread = call i64 @llvm.umin.i64(i64 %most_chunks, i64 %worth)
  %grains_each = call i64 @divide_up(i64 %grains, i64 %spread)
  %rounded = mul i64 %grains_each, %grain
  %even = call i64 @divide_up(i64 %total, i64 %threads)
  %free_size = call i64 @llvm.umin.i64(i64 %rounded, i64 %even)
  %size = select i1 %is_ordered, i64 %grain, i64 %free_size
  %chunks = call i64 @divide_up(i64 %total, i64 %size)
  ; A thread starts on a range of its own, which is still in its cache at the next launch, and then helps with others.
  %starts = call i64 @llvm.umin.i64(i64 %threads, i64 %chunks)
  %free_ranges = call i64 @llvm.umin.i64(i64 %starts, i64 $most_ranges)
  %ranges = select i1 %is_ordered, i64 1, i64 %free_ranges
  %unused = sub i64 64, %ranges
  %stocked = lshr i64 -1, %unused
  store i64 %stocked, ptr %launch->stocked
  store i64 %threads, ptr %launch->threads
  store i64 %size, ptr %launch->chunk_size
  call void @llvm.memset.p0.i64(ptr %launch->locks, i8 0, i64 $lock_count, i1 false)
  br label %fill
fill:
  %which = phi i64 [0, %divide], [%following, %fill]
  %range = getelementptr [$range_bytes x i8], ptr %launch->ranges, i64 %which
  %following = add i64 %which, 1
  %scaled_begin = mul i64 %which, %chunks
  %scaled_end = mul i64 %following, %chunks
  %begin = udiv i64 %scaled_begin, %ranges
  %end = udiv i64 %scaled_end, %ranges
  store i64 %begin, ptr %range->next
  store i64 %end, ptr %range->end
  %is_filled = icmp eq i64 %following, %ranges
  br i1 %is_filled, label %filled, label %fill
filled:
  ; A loop of unknown cost recruits at its first safepoint, if it lasts that long.
  %is_long = icmp ugt i64 %grains, $long_loop
  %is_known = xor i1 %is_unknown, true
  %now = or i1 %is_known, %is_long
  br i1 %now, label %recruit, label %done
recruit:
  call void @recruit(ptr %launch)
  br label %done
done:
  %result = load i64, ptr %launch->threads
  ret i64 %result
}

; The first iteration of the worker's next *piece*: at most `longest` iterations of a chunk. -1 if there is none.
define i64 @qd_claim(ptr %worker) {
entry:
  %launch = load ptr, ptr %worker->launch
  %position = load i64, ptr %worker->position
  %end = load i64, ptr %worker->end
  %is_spent = icmp eq i64 %position, %end
  br i1 %is_spent, label %fetch, label %cut
fetch:
  call void @rest_if_crowded(ptr %worker)
  %chunk = call i64 @claim_chunk(ptr %worker)
  %size = load i64, ptr %launch->chunk_size
  %total = load i64, ptr %launch->iterations
  %chunk_begin = mul i64 %chunk, %size
  %beyond = add i64 %chunk_begin, %size
  %chunk_end = call i64 @llvm.umin.i64(i64 %beyond, i64 %total)
  store i64 %chunk_end, ptr %worker->end
  %exists = icmp ult i64 %chunk_begin, %total
  br i1 %exists, label %cut, label %none
cut:
  %first = phi i64 [%position, %entry], [%chunk_begin, %fetch]
  %last = phi i64 [%end, %entry], [%chunk_end, %fetch]
  %longest = load i64, ptr %launch->longest
  %limit = add i64 %first, %longest
  %stop = call i64 @llvm.umin.i64(i64 %limit, i64 %last)
  store i64 %stop, ptr %worker->position
  %length = sub i64 %stop, %first
  %before = load i64, ptr %worker->unchecked
  %unchecked = add i64 %before, %length
  store i64 %unchecked, ptr %worker->unchecked
  %allowed = mul i64 %longest, $pieces_per_safepoint
  %is_due = icmp ugt i64 %unchecked, %allowed
  br i1 %is_due, label %check, label %found
check:
  store i64 0, ptr %worker->unchecked
  %is_stopped = call preserve_allcc i1 @qd_safepoint(ptr %worker)
  br i1 %is_stopped, label %none, label %found
found:
  ret i64 %first
none:
  ret i64 -1
}

define i64 @qd_piece_end(ptr %worker) {
  %position = load i64, ptr %worker->position
  ret i64 %position
}

; The number of a chunk that nobody has taken, or -1.
;
; `stocked` has a bit for each range that has chunks left. Without it, every worker would end by trying every range.
; A worker's `emptied` has the ranges that it found empty, since the bit is cleared a moment after the last chunk goes.
define internal i64 @claim_chunk(ptr %worker) {
  %launch = load ptr, ptr %worker->launch
  %threads = load i64, ptr %launch->threads
  %is_alone = icmp eq i64 %threads, 1
  br i1 %is_alone, label %alone, label %search
alone:
  %calls = load i64, ptr %worker->emptied
  store i64 1, ptr %worker->emptied
  %only = sub i64 0, %calls
  ret i64 %only
search:
  %emptied = load i64, ptr %worker->emptied
  %stocked = load atomic i64, ptr %launch->stocked monotonic, align 8
  %untried = xor i64 %emptied, -1
  %candidates = and i64 %stocked, %untried
  %stopped = load atomic i64, ptr %launch->stopped monotonic, align 8
  %is_stopped = icmp ne i64 %stopped, 0
  %all_empty = icmp eq i64 %candidates, 0
  %is_over = or i1 %is_stopped, %all_empty
  br i1 %is_over, label %none, label %try
try:
  ; The first candidate from the worker's own range onwards, in a circle.
  %number = load i64, ptr %worker->number
  %rotated = call i64 @llvm.fshr.i64(i64 %candidates, i64 %candidates, i64 %number)
  %distance = call i64 @llvm.cttz.i64(i64 %rotated, i1 true)
  %turn = add i64 %number, %distance
  %which = urem i64 %turn, 64
  %bit = shl i64 1, %which
  %range = getelementptr [$range_bytes x i8], ptr %launch->ranges, i64 %which
  %chunk = atomicrmw add ptr %range->next, i64 1 monotonic
  %end = load i64, ptr %range->end
  %left = sub i64 %end, %chunk
  %is_ours = icmp sgt i64 %left, 0
  br i1 %is_ours, label %taken, label %move_on
taken:
  %was_last = icmp eq i64 %left, 1
  br i1 %was_last, label %strike, label %found
strike:
  atomicrmw xor ptr %launch->stocked, i64 %bit monotonic
  br label %found
found:
  ret i64 %chunk
move_on:
  %more = or i64 %emptied, %bit
  store i64 %more, ptr %worker->emptied
  br label %search
none:
  ret i64 -1
}

define internal i64 @divide_up(i64 %a, i64 %b) {
  %less = sub i64 %b, 1
  %sum = add i64 %a, %less
  %quotient = udiv i64 %sum, %b
  ret i64 %quotient
}
