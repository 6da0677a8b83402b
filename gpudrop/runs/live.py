"""A run while it trains, as its watchers may use it: they sample its current weights, and ask it to stop."""

import logging
from contextvars import ContextVar
from functools import cached_property

from gpudrop.backend.dtypes import HostArray
from gpudrop.backend.watch import region
from gpudrop.base import checks
from gpudrop.base.errors import InputError, NonFiniteError, StateError
from gpudrop.base.phases import counting
from gpudrop.data.questions import opened
from gpudrop.data.read.records import Form
from gpudrop.data.read.text import check_characters
from gpudrop.data.tokenize.template import ChatTemplate, end_of_turn
from gpudrop.flags import DEFAULT_SHOWN_TOKENS
from gpudrop.inference.sampling import until
from gpudrop.model.decoding import Sampling
from gpudrop.model.generation import Prompt, Stream, TextGenerator
from gpudrop.runs.rollouts import Rollouts
from gpudrop.runs.stepper import Stepper

training: ContextVar["Live"] = ContextVar("training")

_log = logging.getLogger(__name__)


class Live:
    """Making one refuses a `--sample-prompt` that cannot be answered, before anything is written."""

    def __init__(self, stepper: Stepper) -> None:
        job, settings = stepper.job, stepper.job.settings
        self.stepper, self.is_stopped = stepper, False
        self._tokenizer, self._context = job.tokenizer, job.model.config.context
        self._generators: dict[float, TextGenerator] = {}  # by temperature, all in one memory
        self._prompts = {prompt: self._ids(prompt, None) for prompt in settings.sample_prompt or ()}

    @staticmethod
    def current() -> "Live":
        live = training.get(None)
        if live is None:
            raise StateError("no run is training; a callback can sample and stop from on_start to on_end")
        return live

    def sample(self, prompt: str, max_tokens: int, temperature: float, seed: int, chat: bool | None) -> str:
        most = checks.whole("max_tokens", max_tokens, least=0)
        return self._answer(
            self._ids(prompt, chat), most, checks.real("temperature", temperature, least=0), seed
        )

    def samples(self) -> dict[str, str]:
        """The likeliest answer to each `--sample-prompt`. Showing one is no reason for a run to fail."""
        answers = {}
        for prompt, ids in self._prompts.items():
            try:
                answers[prompt] = self._answer(ids, DEFAULT_SHOWN_TOKENS, 0.0, 0)
            except NonFiniteError as error:
                _log.warning("there is no answer to %r: %s", prompt, error)
        return answers

    def _ids(self, prompt: str, chat: bool | None) -> HostArray:
        """Unless `chat` says, it is a user's message if the run's own prompts are."""
        job, tokenizer = self.stepper.job, self._tokenizer
        if job.placement.spec.cut:
            raise InputError(
                "a model that --cut splits between two processes cannot be sampled while it trains"
            )
        if not isinstance(prompt, str):
            raise InputError(f"a prompt must be text, not a {type(prompt).__name__}")
        check_characters(prompt)
        has_template = tokenizer.conventions.template is not None
        if chat is None:
            forms = {file.form for file in job.splits.whole.files}
            chat = has_template and bool(forms & {Form.CHATS, Form.INSTRUCTIONS, Form.PAIRS})
        if not chat:
            return opened(tokenizer, prompt.removeprefix(tokenizer.opening_text) or "\n")
        if not has_template:
            raise InputError("the run's tokenizer has no chat template")
        return ChatTemplate(tokenizer).prompt([{"role": "user", "content": prompt}])

    def _answer(self, ids: HostArray, max_tokens: int, temperature: float, seed: int) -> str:
        if temperature not in self._generators:
            self._generators[temperature] = self._generator.choosing(
                Sampling(temperature=temperature), self._ends
            )
        stream = Stream(lambda **size: self._generators[temperature], self._context, self._context, seed)
        with region("evaluation"):
            made = counting("token", stream.after(Prompt(ids, max_tokens)))
            return "".join(until(end_of_turn(self._tokenizer), self._tokenizer.decode(made)))

    @cached_property
    def _generator(self) -> TextGenerator:
        """The one that the plan has."""
        if isinstance(self.stepper.feed, Rollouts):
            return self.stepper.feed.generator
        return TextGenerator(self.stepper.network, Sampling(), self._ends, rows=1, capacity=self._context)

    def _ends(self, ids: list[int]) -> bool:
        return ids[-1] in self._tokenizer.stops
