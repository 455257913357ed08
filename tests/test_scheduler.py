"""The scheduler and page pool, driven by a pretend model that really reads and writes its pages."""

import zlib

from hypothesis import given, settings
from hypothesis import strategies as st

from mortice.engine.messages import Request
from mortice.engine.pages import NULL_PAGE, PagePool
from mortice.engine.scheduler import Scheduler
from mortice.planning.groups import cache_groups, pages_held
from mortice.registry import Registry

POLICIES = Registry().policies
STOP, POISON = 0, 9


def next_token(tokens):
    return zlib.crc32(bytes(tokens)) % 7


def answer(request):
    tokens = list(request.prompt)
    while len(tokens) - len(request.prompt) < request.max_tokens:
        tokens.append(next_token(tokens))
        if tokens[-1] in request.stop_token_ids:
            break
    return tokens[len(request.prompt) :]


class Machine:
    """A slot holds the whole prefix that it was computed from, so any stale or foreign page shows."""

    def __init__(
        self, policy="fcfs", pages=64, page_size=4, rows=8, budget=64, overlap=False, prefix_cache=True,
        windows=(None,), long_after=None,
    ):  # fmt: skip
        self.scheduler = Scheduler(
            POLICIES[policy],
            PagePool(pages, page_size, windows),
            max_sequences=rows,
            max_tokens=budget,
            prefix_cache=prefix_cache,
            wipe=self.wipe,
            long_after=long_after,
        )
        self.page_size, self.rows, self.budget, self.overlap = page_size, rows, budget, overlap
        self.windows, self.long_after = windows, long_after or 10**9
        self.slots, self.sampled, self.in_flight = {}, {}, None
        self.outputs, self.finished, self.computed = {}, {}, 0

    def wipe(self, pages):
        self.slots = {slot: held for slot, held in self.slots.items() if slot[0] not in pages}

    def compute(self, chunk):
        sequence, end = chunk.sequence, chunk.start + chunk.size
        if chunk.guess is not None:
            tokens = [*self.last_seen, chunk.guess]
        else:
            tokens = sequence.tokens + (
                [self.sampled[sequence]] if chunk.start == len(sequence.tokens) else []
            )
        assert bool(sequence.position_offset) == (len(tokens) > self.long_after)
        for group, (window, table) in enumerate(zip(self.windows, sequence.holding.tables, strict=True)):
            for position in range(max(0, chunk.start + 1 - window) if window else 0, end):
                slot = table[position // self.page_size], position % self.page_size
                assert NULL_PAGE < slot[0] <= self.scheduler.pool.size
                held = group, sequence.position_offset, sequence.request.cache_salt, tokens[: position + 1]
                if position >= chunk.start:
                    self.slots[slot] = held
                assert self.slots[slot] == held
        seen = self.last_seen = tokens[:end]
        self.sampled[sequence] = next_token(seen)
        return -1 if POISON in seen else next_token(seen)

    def step(self, guess=None):
        guesses = {}
        if guess:
            self.retire()
            guesses = {sequence: guess(sequence.tokens) for sequence in self.scheduler.running}
        step = self.scheduler.schedule(guesses)
        self.computed += (size := sum(chunk.size for chunk in step))
        assert size <= self.budget
        assert len({chunk.sequence.row for chunk in step}) == len({chunk.sequence for chunk in step})
        assert len(step) <= self.rows
        launched = (step, [self.compute(chunk) for chunk in step]) if step else None
        self.retire()
        self.in_flight = launched
        if guess or not self.overlap:
            self.retire()

    def retire(self):
        launched, self.in_flight = self.in_flight, None
        for progress in filter(None, self.scheduler.retire(*launched) if launched else []):
            assert progress.id not in self.finished
            self.outputs.setdefault(progress.id, []).extend(
                [] if progress.token is None else [progress.token]
            )
            if progress.finish:
                self.finished[progress.id] = progress.finish

    def drain(self, *requests):
        for request in requests:
            self.scheduler.add(request)
        for _ in range(5000):
            if self.scheduler.idle:
                return
            self.step()
        raise AssertionError("some request never ends")


@settings(max_examples=800, derandomize=True, deadline=None, database=None)
@given(st.randoms(use_true_random=True), st.sampled_from(sorted(POLICIES)), st.booleans(), st.booleans())
def test_every_request_ends_rightly_and_every_page_comes_back(random, policy, overlap, prefix_cache):
    page_size, budget = random.randint(1, 4), random.randint(1, 20)
    longest = random.randint(1, 12) * page_size
    windows = random.choice([[None], [None], [3], [None, 1], [None, 5, 5], [2, 9]])
    pages = sum(pages_held(longest, window, page_size, budget) for window in windows) + random.choice(
        [0, 0, 9]
    )
    settings = random.randint(1, 6), budget, overlap, prefix_cache, windows, random.choice([None, None, 7])
    machine = Machine(policy, pages, page_size, *settings)
    stems = [random.choices([1, 2], k=longest) for _ in range(2)]

    def guess(tokens):
        guessed = []
        for _ in range(random.randint(0, 5)):
            guessed.append(next_token(tokens + guessed) if random.random() < 0.8 else 1)
        return guessed

    requests, aborted = [], set()
    for _ in range(80):
        action = random.random()
        if action < 0.3:
            prompt = random.choice(stems)[: random.randint(1, longest)]
            prompt[random.randrange(len(prompt))] = random.choice([1, 1, 2, 2, 3, 3, POISON])
            stops = frozenset([STOP] if random.random() < 0.3 else [])
            room = random.randint(0, longest - len(prompt))
            priority = random.randint(0, 2)
            requests.append(
                Request(
                    id=len(requests),
                    prompt=prompt,
                    max_tokens=room,
                    stop_token_ids=stops,
                    priority=priority,
                    cache_salt=random.choice([b"", b"", b"other"]),
                )
            )
            machine.scheduler.add(requests[-1])
        elif action < 0.38 and requests:
            aborted.add(victim := random.choice(requests).id)
            machine.scheduler.abort(victim)
        elif action < 0.39:
            machine.scheduler.pool.forget_prefixes()
        else:
            machine.step(guess if action > 0.8 else None)
    machine.drain()

    for request in requests:
        output = machine.outputs.get(request.id, [])
        if request.id not in machine.finished:
            assert request.id in aborted
            assert output == answer(request)[: len(output)]
        elif POISON in request.prompt:
            assert (machine.finished[request.id], output) == ("not finite", [])
        else:
            assert output == answer(request)
    pool = machine.scheduler.pool
    assert pool.available == pages
    assert sorted(pool.take() for _ in range(pages)) == list(range(1, pages + 1))
    assert len(machine.scheduler._free_rows) == machine.rows


def test_requests_that_arrive_together_compute_their_prefix_once():
    machine = Machine(budget=16)
    machine.drain(*(Request(id=i, prompt=[1] * 40 + [i + 2], max_tokens=1) for i in range(6)))
    assert machine.computed == 40 + 6


def test_pages_of_a_step_that_is_not_finite_are_wiped_and_not_cached():
    machine = Machine()
    machine.drain(Request(id=0, prompt=[1] * 8 + [POISON] + [1] * 8, max_tokens=1))
    assert not machine.slots
    machine.drain(Request(id=1, prompt=[1] * 9, max_tokens=1))
    assert machine.computed == 17 + 9


def test_the_least_recently_used_prefix_goes_first():
    machine = Machine(pages=5)
    for number, token in enumerate([1, 2, 1, 3]):
        machine.drain(Request(id=number, prompt=[token] * 9, max_tokens=1))
    before = machine.computed
    machine.drain(Request(id=4, prompt=[1] * 9, max_tokens=1))
    assert machine.computed == before + 1


def test_a_prefix_hit_needs_only_the_pages_that_each_group_will_read():
    machine = Machine(pages=15, budget=8, windows=[None, 6])
    machine.drain(Request(id=0, prompt=[*[1, 2, 3] * 13, 4], max_tokens=1))
    machine.drain(Request(id=1, prompt=[*[1, 2, 3] * 13, 5], max_tokens=1))
    assert machine.computed == 40 + 4
    # The pages of this one's window were evicted, although the other group still has its prefix.
    machine.drain(Request(id=2, prompt=[1, 2, 3] * 5, max_tokens=1))
    assert machine.computed == 44 + 15


def test_layers_are_cut_into_few_groups_with_little_waste():
    def shape(windows):
        return [(group.window, len(group.layers)) for group in cache_groups(windows)]

    assert shape([4096] * 32) == [(4096, 32)]
    assert shape([4096, None] * 23) == [(None, 23), (4096, 23)]
    assert shape(([512] * 5 + [None]) * 8) == [(None, 8)] + [(512, 8)] * 5
    assert shape(([512] * 5 + [None]) * 5 + [512] * 4) == [(None, 5)] + [(512, 5)] * 5 + [(512, 4)]


def finishing_order(policy):
    machine = Machine(policy, rows=1)
    machine.drain(Request(id=0, prompt=[1] * 9, max_tokens=1))
    machine.drain(
        Request(id=1, prompt=[2] * 9, max_tokens=2, priority=5),
        Request(id=2, prompt=[3] * 9, max_tokens=2, priority=-1),
        Request(id=3, prompt=[1] * 9, max_tokens=2, priority=7),
    )
    return list(machine.finished)[1:]


def test_each_policy_has_its_order():
    assert finishing_order("fcfs") == [1, 2, 3]
    assert finishing_order("priority") == [2, 1, 3]
    assert finishing_order("longest-prefix") == [3, 1, 2]


def test_priority_preempts_the_least_urgent():
    machine = Machine("priority", pages=5)
    machine.scheduler.add(Request(id=0, prompt=[1] * 4, max_tokens=12, priority=9))
    machine.step()
    machine.drain(Request(id=1, prompt=[2] * 4, max_tokens=12))
    assert machine.scheduler.preemptions
    assert list(machine.finished) == [1, 0]
