"""A Modelfile, by which Ollama takes a GGUF file.

Ollama wants a template in Go's language, and without one it guesses or uses none. So the model's own template
renders some chats of stand-ins, and what it writes round each question becomes a *frame* of the Go template.
"""

import logging
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from gpudrop.base.errors import InputError
from gpudrop.base.shell import quoted
from gpudrop.data.chat.messages import Message
from gpudrop.data.chat.sandbox import STAND_IN
from gpudrop.data.tokenize.template import ChatError, ChatTemplate
from gpudrop.data.tokenize.tokenizer import Tokenizer
from gpudrop.model.decoding import Sampling

# A stand-in is a letter for its role, and its turn. A template that trims it takes off the form feeds.
_SLOT = re.compile(rf"(\f?{STAND_IN}[sqa]\d\f?)")
_ANSWER = re.compile(rf"\f?{STAND_IN}a\d\f?")
_THOUGHT = f"<think>\n{STAND_IN}t\n</think>\n\n"

_TURNS = """\
{{- $last := 0 }}{{ $begun := false }}
{{- range $i, $m := .Messages }}{{ if eq .Role "user" }}{{ $last = $i }}{{ end }}{{ end }}
{{- range $i, $m := .Messages }}
  {{- if eq .Role "user" }}
    {{- if and (not $begun) (eq $i $last) }}%(only)s
    {{- else if not $begun }}%(first)s
    {{- else if ne $i $last }}%(middle)s
    {{- else }}%(last)s
    {{- end }}{{ $begun = true }}
  {{- else if eq .Role "assistant" }}
    {{- if not $begun }}%(unasked)s{{ $begun = true }}{{ end }}%(answer)s%(thoughts)s
  {{- end }}
{{- end }}"""
# Go's templates can neither trim nor subtract. A text less its first byte is as long as the place of its last.
_TRIMMED = r"""
{{- define "trimmed" }}{{ if . }}{{ $end := len (slice . 1) }}
  {{- if eq (slice . 0 1) " " "\n" "\r" "\t" }}{{ template "trimmed" (slice . 1) }}
  {{- else if eq (slice . $end) " " "\n" "\r" "\t" }}{{ template "trimmed" (slice . 0 $end) }}
  {{- else }}{{ . }}{{ end }}
{{- end }}{{ end }}"""
# From this Ollama learns the tags. It then keeps reasoning apart from the answer, and so out of later prompts.
_THOUGHTS = "{{ if false }}<think>{{ .Thinking }}</think>{{ end }}"

_log = logging.getLogger(__name__)


class _Frames(NamedTuple):
    """What stands between two answers, for a question in each place of a chat."""

    only: str
    first: str
    middle: str
    last: str
    answer: str
    drops_thoughts: bool


def modelfile(name: str, tokenizer: Tokenizer, stops: Sequence[str], context: int) -> str | None:
    """For the file of that `name` beside it. None, with a warning, if Ollama would not get the model's prompts."""
    try:
        if not name.isprintable() or name != name.strip():
            raise InputError("Ollama cannot read such a name")
        lines = [f"FROM ./{name}", f'TEMPLATE """{_template(tokenizer)}"""']
    except InputError as error:
        _log.warning("%s gets no Modelfile for Ollama: %s", name, error)
        return None
    for stop in filter(str.isprintable, dict.fromkeys(stops)):  # it has no escapes, and drops the others
        quote = '"""' if '"' in stop else '"'
        lines.append(f"PARAMETER stop {quote}{stop}{quote}")
    if not stops:
        lines.append(f"PARAMETER num_predict {context}")
    settings = (tokenizer.conventions.sampling or Sampling()).under().given
    settings["repeat_penalty"] = settings.pop("repetition_penalty", 1)  # Ollama has one unless it is told
    if settings["repeat_penalty"] != 1:
        settings["repeat_last_n"] = -1  # the whole context
    lines += [f"PARAMETER {key} {value}" for key, value in settings.items()]
    return "\n".join(lines) + "\n"


def commands(model: Path, modelfile: Path, text: str, architecture: str) -> list[str]:
    """Those that make Ollama's model and talk to it. The `text` is that of the `modelfile`."""
    name = "-".join(re.findall("[a-z0-9_.]+", model.stem.lower())).lstrip(".-")[:80] or "model"
    run = f"ollama run {name}"
    if architecture == "gemma4":
        thinks = str("<|think|>" in text).lower()
        run += f" --think={thinks}"
        _log.warning(
            "Ollama has a template of its own for Gemma 4, whatever a Modelfile says. "
            "To get the prompts of training, set `think` to %s in each request.",
            thinks,
        )
    return [f"ollama create {name} -f {quoted(str(modelfile))}", run]


def _template(tokenizer: Tokenizer) -> str:
    if tokenizer.conventions.template is None:
        return "{{ .Prompt }}"
    plain = _frames(tokenizer, has_system=False)
    try:
        instructed = _frames(tokenizer, has_system=True)
    except ChatError:  # it takes no system message, so one leads the first question
        lead = rf"{_stand_in('s', 0)}\n\n\1"
        instructed = plain._replace(only=_SLOT.sub(lead, plain.only), first=_SLOT.sub(lead, plain.first))

    def either(without: str, with_system: str) -> str:
        if without == with_system:
            return _in_go(without)
        return f"{{{{ if $.System }}}}{_in_go(with_system)}{{{{ else }}}}{_in_go(without)}{{{{ end }}}}"

    parts = dict(zip(_Frames._fields, map(either, plain[:-1], instructed[:-1]), strict=False))
    # A chat that the assistant begins gets an empty question.
    parts["unasked"] = either(*(re.sub(rf"\f?{STAND_IN}q0\f?", "", one.first) for one in (plain, instructed)))
    parts["thoughts"] = _THOUGHTS if plain.drops_thoughts else ""
    text = _TURNS % parts
    if '{{ template "trimmed"' in text:
        return text + _TRIMMED
    return text


def _frames(tokenizer: Tokenizer, *, has_system: bool) -> _Frames:
    chats = [_chat(1, has_system), _chat(2, has_system), _chat(4, has_system), _chat(2, has_system, _THOUGHT)]
    *texts, thoughtful = ChatTemplate(tokenizer).prompt_texts(chats)
    # Ollama adds the first token by itself.
    only, two, four = (_parted(text.removeprefix(tokenizer.opening_text)) for text in texts)
    if len(only) != 1 or len(four) != 4 or two != [four[0], four[3]] or four[1] != four[2]:
        raise InputError("its chat template does not write each turn in the same way")
    answer = _ANSWER.findall(texts[1])[0]
    return _Frames(only[0], four[0], four[1], four[3], answer, f"{STAND_IN}t" not in thoughtful)


def _parted(text: str) -> list[str]:
    """At its answers. Each part must have its own question and no other, which then counts as the first."""
    frames = []
    for turn, frame in enumerate(_ANSWER.split(text)):
        if set(re.findall(rf"{STAND_IN}q(\d)", frame)) != {str(turn)}:
            raise InputError("its chat template does not write each message as it is, in its turn")
        frames.append(frame.replace(f"{STAND_IN}q{turn}", f"{STAND_IN}q0"))
    return frames


def _chat(questions: int, has_system: bool, thought: str = "") -> list[Message]:
    said = [("system", _stand_in("s", 0))] if has_system else []
    for turn in range(questions):
        said += [("user", _stand_in("q", turn)), ("assistant", thought + _stand_in("a", turn))]
    return [{"role": role, "content": content} for role, content in said[:-1]]


def _stand_in(role: str, turn: int) -> str:
    return f"\f{STAND_IN}{role}{turn}\f"


def _in_go(frame: str) -> str:
    """Its texts are literals in ASCII with no quote in them, so none can act in the template or end it."""
    actions = []
    for piece in filter(None, _SLOT.split(frame)):
        field = "$.System" if f"{STAND_IN}s" in piece else ".Content"
        if not _SLOT.fullmatch(piece):
            actions.append(f'"{"".join(map(_escaped, piece))}"')
        elif piece.endswith("\f"):
            actions.append(field)
        else:
            actions.append(f'template "trimmed" {field}')
    return "".join(f"{{{{ {action} }}}}" for action in actions)


def _escaped(character: str) -> str:
    if character == "\n":
        return r"\n"
    if " " <= character <= "~" and character not in '"\\':
        return character
    return rf"\U{ord(character):08x}"
