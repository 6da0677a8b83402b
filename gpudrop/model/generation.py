"""The one loop over tokens: rows of text that grow side by side, each of which gives its place to the next."""

import copy
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from gpudrop.autograd.tensor import Tensor
from gpudrop.autograd.tiles import heaviest_lengths
from gpudrop.backend import ops
from gpudrop.backend.array import Array
from gpudrop.backend.dtypes import FLOAT32, INT32, UINT64, HostArray, wide
from gpudrop.backend.program import Programs
from gpudrop.base import rng
from gpudrop.base.errors import InputError, NonFiniteError, StateError
from gpudrop.base.interrupts import uninterrupted
from gpudrop.model.batch import Batch, prepacked
from gpudrop.model.cache import Cache
from gpudrop.model.decoding import Sampling
from gpudrop.model.network import Network
from gpudrop.model.weight import round_up

Ends = Callable[[list[int]], bool]  # whether an answer is over with the last of these ids
Whole = Callable[[HostArray], Tensor]  # the logits `[1, vocab]` that follow a text, with no cache

STEPS_A_WAIT = 8  # on a card. A row that ends meanwhile runs on, and what it makes is dropped.


class Prompt(NamedTuple):
    """Its `number`, the seed and a sample's number choose a stream of words. Each new token takes the next one."""

    ids: HostArray
    max_tokens: int
    number: int = 0
    first_word: int = 0
    stable: int = 0  # so many of the ids will begin the next prompt too


@dataclass(eq=False)
class Answer:
    """Each of the `ids` has the log-probability with which it was drawn, which is 0 at temperature 0.

    One that has `ended` has the token that ended it. Any other was cut short, by `max_tokens` or by the capacity.
    """

    prompt: Prompt
    sample: int
    key: int
    room: int  # for so many more ids, so 0 once it is over
    ids: list[int] = field(default_factory=list)
    log_probabilities: list[float] = field(default_factory=list)
    ended: bool = False


class TextGenerator:
    """It runs in the network's own arena, so a trainer may change the weights between its calls.

    An answer follows from the weights, its prompt, its words, `rows` and `capacity`. Which row it gets follows from
    the answers before it, and that changes a bit only where a library's product rounds two rows differently.

    A prompt's first `at_once` tokens go through the training attention, once for all its `samples`. With `recalls`,
    one row goes on from whatever it holds of the next prompt. With `narrows`, a CPU takes fewer rows for the last
    answers, and copies a prompt's beginning from a row that has it. That is much quicker there, but makes an answer's
    rounding depend on the others.
    """

    def __init__(
        self,
        network: Network,
        sampling: Sampling,
        ends: Ends,
        *,
        rows: int,
        capacity: int,
        samples: int = 1,
        at_once: int | None = None,
        recalls: bool = False,
        narrows: bool = False,
        whole: Whole | None = None,
    ) -> None:
        backend, vocab = network.backend, network.config.vocab_size
        self.network, self.rows, self.capacity, self.samples = network, rows, capacity, samples
        self._choice, self._ends, self._recalls = sampling.choice(vocab), ends, recalls
        self._at_once, self._whole = at_once or capacity, whole
        if whole is None and network.kept is None:
            self._whole = _running_all(Cache(network, 1, capacity))
        self._narrows = narrows and backend.card is None and self._whole is None
        self._steps, self._live = 1, dict[int, Answer]()
        if self._whole is None:
            # A last row holds a prompt until each of its samples has a place.
            self._cache = Cache(network, rows + (samples > 1), capacity, marks=recalls)
            self._programs = Programs(network.arena())
            if backend.card is not None:
                self._steps = STEPS_A_WAIT
        # For each of the last steps, the rows' tokens and the bits of their log-probabilities.
        self._recent = backend.reserve((self._steps, 2, rows), INT32, "kv_cache")
        self._tokens = self._recent.view(self._recent.size - 2 * rows, (rows,))
        self._log_probabilities = self._recent.view(self._recent.size - rows, (rows,), FLOAT32)
        self._seen = None
        if self._choice.penalty != 1:
            self._seen = backend.reserve((rows, vocab), np.dtype(np.uint8), "kv_cache")

    def choosing(self, sampling: Sampling, ends: Ends | None = None) -> "TextGenerator":
        """Another in the same memory, which gives one sample for each prompt. It has no penalty if this has none."""
        other = copy.copy(self)
        other._choice, other.samples = sampling.choice(self.network.config.vocab_size), 1
        other._programs, other._ends = Programs(self.network.arena()), ends or self._ends
        return other

    def answers(self, prompts: Iterable[Prompt], seed: int) -> Iterator[Answer]:
        """Each prompt's samples, in the order in which they end. A prompt is asked for only when a row is free."""
        return (answer for answer in self.growing(prompts, seed) if not answer.room)

    def growing(self, prompts: Iterable[Prompt], seed: int) -> Iterator[Answer]:
        """As `answers`, but each comes whenever it has grown."""
        waiting = self._unanswered(prompts, seed)
        live: dict[int, Answer] = {}  # by row
        self._live = live
        if self._whole is None and not self._cache.is_current:
            self._cache.clear()
        while True:
            if self._live is not live:
                raise StateError("a later prompt has taken the place of this one")
            if self._whole is None:
                self._cache.check_current()
            free = [row for row in range(self.rows) if row not in live]
            for row, answer in zip(free, waiting, strict=False):
                self._admit(row, answer)
                live[row] = answer
            if not live:
                return
            with uninterrupted():
                self._advance(live, self._narrow(live) if self._narrows else self.rows)
            for row, answer in list(live.items()):
                if not answer.room:
                    del live[row]
                yield answer

    def rehearse(self, longest_prompt: int) -> "TextGenerator":
        """Do all that takes memory, for a plan."""
        most = min(longest_prompt, self.capacity) - 1
        lengths = [*heaviest_lengths(min(most, self._at_once)), min(most, 2 * self._at_once)]
        if self._whole is not None:
            lengths = [length - 1 for length in heaviest_lengths(self.capacity)]
        for length in dict.fromkeys(lengths):
            next(self.growing([Prompt(np.zeros(length + 1, INT32), 1)], 0))
            if self._whole is None:
                self._cache.clear()
        return self

    def _unanswered(self, prompts: Iterable[Prompt], seed: int) -> Iterator[Answer]:
        key = rng.key(rng.check_word("seed", seed), rng.Purpose.SAMPLING)
        for prompt in prompts:
            room = min(prompt.max_tokens, self.capacity + 1 - len(prompt.ids))
            if room < 1 or not len(prompt.ids):
                raise InputError(
                    f"a prompt needs 1 to {self.capacity:,} tokens and room for an answer; "
                    f"this has {len(prompt.ids):,}, and max_tokens is {prompt.max_tokens:,}"
                )
            for sample in range(self.samples):
                yield Answer(prompt, sample, rng.word(rng.word(key, prompt.number), sample), room)

    def _admit(self, row: int, answer: Answer) -> None:
        """A prompt's last token goes through a step, as a new token does, so that only steps need the head."""
        ids = answer.prompt.ids
        if self._whole is None and self.samples == 1:
            self._fill(row, answer.prompt)
        elif self._whole is None:
            if answer.sample == 0:
                self._fill(self.rows, answer.prompt)
            self._cache.copy_row(self.rows, row)
        self._tokens[row : row + 1].write(ids[-1:])
        if self._seen is not None:
            self._seen[row : row + 1].write(np.isin(np.arange(self._seen.shape[1]), ids))

    def _fill(self, row: int, prompt: Prompt) -> None:
        cache, ids = self._cache, prompt.ids[:-1]
        if self._narrows:
            cache.borrow_beginning(row, ids)
        else:
            cache.keep_beginning_of(row, ids if self._recalls else ids[:0])
        stable = min(prompt.stable, len(ids))
        if cache.has_marks and stable > cache.lengths[row]:
            cache.fill(row, ids[:stable], self._at_once)
            cache.mark()
        cache.fill(row, ids, self._at_once)

    def _narrow(self, live: dict[int, Answer]) -> int:
        """Move the answers into one of a few counts of first rows, each of which has a graph, and return that count."""
        count = min(round_up(len(live), 8), 1 << (len(live) - 1).bit_length(), self.rows)
        free = [row for row in range(count) if row not in live]
        for source, target in zip([row for row in live if row >= count], free, strict=False):
            self._cache.copy_row(source, target)
            for array in filter(None, (self._tokens, self._seen)):
                self.network.backend.copy(array[source : source + 1], array[target : target + 1])
            live[target] = live.pop(source)
        return count

    def _advance(self, live: dict[int, Answer], rows: int) -> None:
        """Some steps of the first `rows`, and then one wait."""
        steps = min(self._steps, *(answer.room for answer in live.values()))
        words = np.zeros((steps, rows), UINT64)
        for row, answer in live.items():
            words[:, row] = rng.words(answer.key, answer.prompt.first_word + len(answer.ids), steps)
        if self._whole is None:
            self._cached_steps(live, words)
        else:
            self._whole_step(self._whole, live, words[0])
        tokens, bits = self._recent.read()[-steps:].transpose(1, 2, 0)
        for row, answer in live.items():
            if self._whole is None:
                self._cache.note(row, [(answer.ids or answer.prompt.ids)[-1], *tokens[row, :-1]])
            self._extend(answer, tokens[row].tolist(), bits.view(FLOAT32)[row].tolist())

    def _cached_steps(self, live: Collection[int], words: HostArray) -> None:
        """A row that has no answer begins a text at each step, which costs it no attention."""
        cache, rows = self._cache, words.shape[1]
        batch, is_live = prepacked(Batch(np.zeros((rows, 1), INT32))), np.isin(np.arange(rows), list(live))
        cache.lengths[:rows] *= is_live

        def work(words: Array, *inputs: Array) -> None:
            hidden = cache.hidden(slice(rows), *inputs, ids=self._tokens.view(0, (rows, 1)))
            self._choose(self.network.logits(hidden.reshape(rows, -1)), words)

        for step, of_step in enumerate(words):
            inputs = cache.inputs(batch, cache.lengths[:rows] + step * is_live)
            with cache.changing():
                self._programs.prepare("step", work, [of_step, *inputs])()

    def _whole_step(self, whole: Whole, live: dict[int, Answer], words: HostArray) -> None:
        backend = self.network.backend
        logits = backend.zeros((self.rows, self.network.config.vocab_size), wide(self.network.dtype))
        for row, answer in live.items():
            text = np.array([*answer.prompt.ids, *answer.ids], INT32)
            backend.copy(whole(text).wide_data, logits[row : row + 1])
        self._choose(Tensor(logits), backend.upload(words))

    def _choose(self, logits: Tensor, words: Array) -> None:
        if self._steps > 1:
            self.network.backend.copy(self._recent[1:].copy(), self._recent[:-1])
        rows = slice(words.size)
        tokens, seen = self._tokens[rows], self._seen and self._seen[rows]
        ops.choose(logits.wide_data, words, tokens, self._log_probabilities[rows], self._choice, seen)

    def _extend(self, answer: Answer, tokens: list[int], log_probabilities: list[float]) -> None:
        for token, log_probability in zip(tokens, log_probabilities, strict=True):
            if np.isnan(log_probability):
                raise NonFiniteError("the model's logits are NaN or infinite, so no token can be chosen")
            answer.ids.append(token)
            answer.log_probabilities.append(log_probability)
            answer.room -= 1
            if self._ends(answer.ids):
                answer.room, answer.ended = 0, True
                return


def _running_all(cache: Cache) -> Whole:
    def whole(text: HostArray) -> Tensor:
        cache.clear()
        return cache.extend(Batch([text]))

    return whole


class Stream:
    """One text at a time, token by token. When the context is full, the model goes on from the later half.

    Its cache doubles as needed, since one for a whole context can take gigabytes.
    """

    def __init__(self, make: Callable[..., TextGenerator], capacity: int, context: int, seed: int) -> None:
        self._make, self._capacity, self._context = make, min(capacity, context), context
        self._seed = rng.check_word("seed", seed)
        self._generator: TextGenerator | None = None

    def after(self, prompt: Prompt) -> Iterator[int]:
        """The ids that follow it, without one that ends them."""
        prompt = prompt._replace(ids=prompt.ids[-self._context :])
        while prompt.max_tokens:
            given = 0
            for answer in self._with_room_for(len(prompt.ids)).growing([prompt], self._seed):
                yield from answer.ids[given : len(answer.ids) - answer.ended]
                if answer.ended:
                    return
                given = len(answer.ids)
            ids, stable = np.append(prompt.ids, answer.ids), prompt.stable
            if len(ids) > self._context:
                ids, stable = ids[-max(self._context // 2, 1) :], 0
            prompt = Prompt(ids, prompt.max_tokens - given, prompt.number, prompt.first_word + given, stable)

    def _with_room_for(self, length: int) -> TextGenerator:
        if length > self._capacity:
            self._generator = None  # the old and the new never exist at once
            self._capacity = min(2 * length, self._context)
        if self._generator is None:
            self._generator = self._make(rows=1, capacity=self._capacity)
        return self._generator
