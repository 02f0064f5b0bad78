from hypothesis import given, settings, strategies as st

from rollserve.engine.blocks import BlockPool
from rollserve.engine.scheduler import Scheduler
from rollserve.engine.sequence import BLOCK_SIZE, Sequence, blocks_for


def request(rid, token_ids, score_prompt=False):
    return Sequence(rid, list(token_ids), len(token_ids), 0 if score_prompt else len(token_ids) - 1)


def make(num_blocks=100, max_idle_blocks=100, max_sequences=8, max_prefill_tokens=64, **options):
    blocks = BlockPool(num_blocks, max_idle_blocks)
    return Scheduler(blocks, max_sequences=max_sequences, max_prefill_tokens=max_prefill_tokens, **options)


def step(scheduler):
    chunks = scheduler.schedule()
    for chunk in chunks:
        if not chunk.sequence.num_pending:
            chunk.sequence.token_ids.append(0)
    return [(chunk.sequence.rid, chunk.start, chunk.end) for chunk in chunks]


def test_a_long_prompt_is_split_and_running_sequences_keep_decoding():
    scheduler = make()
    scheduler.add(request(1, [1] * 5))
    assert step(scheduler) == [(1, 0, 5)]
    scheduler.add(request(2, [2] * 150))
    scheduler.add(request(3, [3] * 90))
    assert step(scheduler) == [(1, 5, 6), (2, 0, 64)]
    assert step(scheduler) == [(1, 6, 7), (2, 64, 128)]
    assert step(scheduler) == [(1, 7, 8), (2, 128, 150), (3, 0, 42)]


def test_a_short_prompt_passes_long_ones_in_a_small_step():
    scheduler = make(num_blocks=1000, busy_prefill_tokens=16)
    for rid in range(4):
        scheduler.add(request(rid, [rid] * 2000))
    assert step(scheduler) == [(0, 0, 64)]
    scheduler.add(medium := request(4, [4] * 100))
    assert step(scheduler) == [(4, 0, 32), (0, 64, 96)]
    scheduler.add(request(5, [5] * 5))
    assert step(scheduler) == [(5, 0, 5), (4, 32, 59), (0, 96, 128)]
    scheduler.remove(medium)
    scheduler.remove(scheduler.running[-1])
    scheduler.add(request(6, [6] * 5))
    assert step(scheduler) == [(6, 0, 5), (0, 128, 139)]


def test_a_flood_of_short_prompts_leaves_the_oldest_half_of_each_step():
    scheduler = make(num_blocks=1000)
    scheduler.add(long := request(0, [0] * 640))
    for rid in range(1, 1000):
        scheduler.add(request(rid, [rid] * 20))
    for _ in range(20):
        step(scheduler)
        for sequence in [each for each in scheduler.running if each.num_generated and each is not long]:
            scheduler.remove(sequence)
    assert long.num_generated


def test_a_short_prompt_waits_for_a_prefix_that_a_long_one_is_computing():
    scheduler = make()
    scheduler.add(request(0, [*range(96), *[0] * 900]))
    scheduler.add(request(1, [*range(96), 1, 1]))
    assert [step(scheduler) for _ in range(3)] == [[(0, 0, 64)], [(0, 64, 128)], [(1, 96, 98), (0, 128, 142)]]


def test_prompts_get_a_smaller_budget_while_streams_run():
    scheduler = make(busy_prefill_tokens=8)
    scheduler.add(first := request(0, [0] * 70))
    scheduler.add(request(1, [1] * 200))
    assert [step(scheduler) for _ in range(3)] == [[(0, 0, 64)], [(0, 64, 70), (1, 0, 58)], [(0, 70, 71), (1, 58, 66)]]
    scheduler.remove(first)
    assert step(scheduler) == [(1, 66, 130)]

    scheduler = make(busy_prefill_tokens=8)
    for rid in range(7):
        scheduler.add(request(rid, [rid] * 5))
    step(scheduler)
    scheduler.add(request(7, [7] * 200))
    assert step(scheduler)[-1] == (7, 0, 14)


def test_requests_that_arrive_together_compute_their_prefix_once():
    scheduler = make()
    for rid in range(3):
        scheduler.add(request(rid, [*range(96), rid, rid]))
    assert step(scheduler) == [(0, 0, 64)]
    assert step(scheduler) == [(0, 64, 98), (1, 96, 98), (2, 96, 98)]


def test_a_prompt_that_is_all_cached_still_computes_its_last_block():
    scheduler = make()
    scheduler.add(request(1, range(32)))
    scheduler.add(request(2, range(32)))
    assert step(scheduler) == [(1, 0, 32), (2, 16, 32)]


def test_the_newest_sequence_is_preempted_and_resumes_before_later_arrivals():
    scheduler = make(num_blocks=3)
    oldest = request(1, [1] * 16)
    for sequence in (oldest, request(2, [2] * 16), request(3, [3] * 16)):
        scheduler.add(sequence)
    assert step(scheduler) == [(1, 0, 16), (2, 0, 16)]
    assert step(scheduler) == [(1, 16, 17)]
    assert scheduler.waiting.keys() == {2, 3}
    scheduler.remove(oldest)
    assert step(scheduler) == [(2, 16, 17)]  # its first block was still cached


def test_finished_requests_do_not_make_the_cache_touch_new_memory_for_ever():
    scheduler = make(num_blocks=10_000, max_idle_blocks=8)
    for rid in range(200):
        scheduler.add(sequence := request(rid, [rid] * 64))
        step(scheduler)
        scheduler.remove(sequence)
    assert scheduler.blocks.num_touched <= 8 + 4


MAX_PROMPT, MAX_NEW = 70, 40
REQUESTS = st.lists(
    st.fixed_dictionaries(
        {
            "arrives": st.integers(0, 40),
            "prompt": st.builds(
                lambda runs, length: [token for run in runs for token in [run] * 12][:length],
                st.lists(st.integers(0, 1), min_size=6, max_size=6),  # few choices, so that prefixes are shared
                st.integers(1, MAX_PROMPT),
            ),
            "new": st.integers(1, MAX_NEW),
            "aborts_after": st.none() | st.integers(0, 30),
            "score_prompt": st.booleans(),
        }
    ),
    min_size=1,
    max_size=14,
)


@settings(max_examples=300)
@given(REQUESTS, st.integers(0, 12), st.integers(0, 10), st.integers(1, 6), st.integers(1, 80), st.booleans())
def test_any_traffic(requests, spare_blocks, max_idle_blocks, max_sequences, budget, paged):
    """No block is leaked or misread, no request starves, and each ends once with each of its logits given once."""
    num_blocks = blocks_for(MAX_PROMPT + MAX_NEW) + spare_blocks
    blocks = BlockPool(num_blocks, max_idle_blocks, share_prefixes=paged)
    scheduler = Scheduler(blocks, max_sequences=max_sequences, max_prefill_tokens=budget, split_prompts=paged)
    memory = {}  # (block, offset) -> the tokens whose keys and values it holds
    live, ended, logit_positions = {}, [], {rid: [] for rid in range(len(requests))}

    def end(rid):
        scheduler.remove(live.pop(rid))
        ended.append(rid)

    def slot(sequence, position):
        return sequence.block_table[position // BLOCK_SIZE], position % BLOCK_SIZE

    now = 0
    while len(ended) < len(requests):
        for rid, spec in enumerate(requests):
            if now == spec["arrives"]:
                live[rid] = request(rid, spec["prompt"], spec["score_prompt"])
                scheduler.add(live[rid])
            if rid in live and spec["aborts_after"] == now - spec["arrives"]:
                end(rid)
        now += 1
        before = set(scheduler.running)
        chunks = scheduler.schedule()

        served = [chunk.sequence for chunk in chunks]
        assert len(set(served)) == len(served)
        assert bool(chunks) == bool(live)
        assert not live or scheduler.running[0] in served, "the oldest running request advances at every step"
        assert not live or next(iter(live.values())) in served or before >= set(served), "none passes one that waits"
        assert all(sequence in served for sequence in scheduler.running if sequence.num_pending <= 1 or not paged)
        assert len(chunks) <= max_sequences
        assert all(chunk.end > chunk.start for chunk in chunks)
        if paged:
            assert sum(c.end - c.start for c in chunks if c.end - c.start > 1) <= budget
        held = {block for sequence in live.values() for block in sequence.block_table}
        assert blocks.num_free == num_blocks - len(held)
        assert all(0 <= block < num_blocks for block in held)

        for chunk in chunks:
            sequence, spec = chunk.sequence, requests[chunk.sequence.rid]
            for position in range(chunk.start, chunk.end):
                memory[slot(sequence, position)] = sequence.token_ids[: position + 1]
            assert all(memory[slot(sequence, p)] == sequence.token_ids[: p + 1] for p in range(chunk.end))
            logit_positions[sequence.rid] += range(chunk.end - chunk.num_logits, chunk.end)
            if not sequence.num_pending:
                sequence.token_ids.append(sum(sequence.token_ids) % 3)
                if sequence.num_generated == spec["new"]:
                    first = 0 if spec["score_prompt"] else len(spec["prompt"]) - 1
                    assert logit_positions[sequence.rid] == list(range(first, len(sequence.token_ids) - 1))
                    end(sequence.rid)

    assert sorted(ended) == list(range(len(requests)))
    assert blocks.num_free == num_blocks
    assert not scheduler.running
    assert not scheduler.waiting
