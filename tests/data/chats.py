"""Templates that behave as well-known ones do, seeded chats, and for each template the targets of an answer."""

import json
import random
from collections.abc import Callable
from typing import NamedTuple

END = "</s>"
WORDS = [
    "the",
    "café",
    "of",
    "日本語",
    "12",
    "🙂",
    "it's",
    "a<b",
    '"so"',
    "user",
    "assistant",
    "[x]",
    "\n",
    "<i>",
]


class Style(NamedTuple):
    """`target` takes an answer, and the template `drops` these kinds of parts."""

    template: str
    target: Callable[[dict], str]
    drops: set[str]


def _calls(message, write, between=""):
    functions = (call["function"] for call in message.get("tool_calls", ()))
    return between.join(
        write(one["name"], json.dumps(one["arguments"], ensure_ascii=False)) for one in functions
    )


# As Qwen3's: reasoning stays only after the last question, a last answer always has a think block, and
# tools' results share a user's turn.
THINKING = """
{%- set state = namespace(asked=-1) %}
{%- for m in messages %}{% if m.role == 'user' %}{% set state.asked = loop.index0 %}{% endif %}{% endfor %}
{%- if tools or messages[0].role == 'system' %}
  {{- '<s>system\\n' + (messages[0].content if messages[0].role == 'system' else '') }}
  {%- for tool in tools or [] %}{{ '\\n' }}{{ tool | tojson }}{% endfor %}{{ '</s>\\n' }}
{%- endif %}
{%- for m in messages %}
  {%- if m.role == 'user' %}{{ '<s>user\\n' + m.content + '</s>\\n' }}
  {%- elif m.role == 'tool' %}
    {{- '<s>user' if loop.previtem.role != 'tool' }}{{ '\\n<result>\\n' + m.content + '\\n</result>' }}
    {{- '</s>\\n' if loop.last or loop.nextitem.role != 'tool' }}
  {%- elif m.role == 'assistant' %}
    {{- '<s>assistant\\n' }}
    {%- if loop.index0 > state.asked and (loop.last or m.reasoning_content) %}
      {{- '<think>\\n' + (m.reasoning_content or '') + '\\n</think>\\n\\n' }}
    {%- endif %}
    {{- m.content or '' }}
    {%- for call in m.tool_calls or [] %}
      {{- '\\n' if m.content or not loop.first }}
      {{- '<tool_call>' + call.function.name + (call.function.arguments | tojson) + '</tool_call>' }}
    {%- endfor %}
    {{- '</s>\\n' }}
  {%- endif %}
{%- endfor %}
{{- '<s>assistant\\n' if add_generation_prompt }}"""


def _thinking(message):
    reasoning = message.get("reasoning_content") or message.get("reasoning") or ""
    think = f"<think>\n{reasoning}\n</think>\n\n"
    calls = _calls(message, "<tool_call>{}{}</tool_call>".format, "\n")
    return think + "\n".join(filter(None, [message.get("content"), calls])) + END


# As Llama 3's: a dated system turn, the tools in the first question, trimmed texts, and calls in place of text.
DATED = """
{%- set today = strftime_now('%d %b %Y') if false else '2 May 2020' %}
{%- set ruled = messages[0].role == 'system' %}
{{- bos_token + '<head>system</head>\\n\\nToday: ' + today + '\\n' + (messages[0].content | trim if ruled else '') }}
{{- eos_token }}
{%- for m in messages[1 if ruled else 0:] %}
  {{- '<head>' + ('ipython' if m.role == 'tool' else m.role) + '</head>\\n\\n' }}
  {%- if loop.first and tools is not none %}{{ tools | tojson(indent=4) }}{{ '\\n\\n' }}{% endif %}
  {%- if 'tool_calls' in m %}
    {%- for call in m.tool_calls %}{{ '{"' + call.function.name + '": ' }}{{ call.function.arguments | tojson }}}
    {%- endfor %}
  {%- elif m.role == 'tool' %}{{ m.content | tojson }}
  {%- else %}{{ m.content | trim }}
  {%- endif %}
  {{- eos_token }}
{%- endfor %}
{{- '<head>assistant</head>\\n\\n' if add_generation_prompt }}"""


def _dated(message):
    return (_calls(message, '{{"{}": {}}}'.format) or message["content"].strip()) + END


# As Gemma's: the system message opens the first question, roles must alternate, and there are no calls.
ALTERNATING = """
{%- set ruled = messages[0].role == 'system' %}
{{- bos_token }}
{%- for m in messages[1 if ruled else 0:] %}
  {%- if (m.role == 'assistant') == (loop.index is odd) %}{{ raise_exception('take turns') }}{% endif %}
  {{- '<turn>' + ('model' if m.role == 'assistant' else 'user') + '\\n' }}
  {{- messages[0].content + '\\n\\n' if ruled and loop.first }}{{ m.content | trim }}{{ '</s>\\n' }}
{%- endfor %}
{{- '<turn>model\\n' if add_generation_prompt }}"""


def _alternating(message):
    return (message.get("content") or "").strip() + END if (message.get("content") or "").strip() else ""


# As Mistral's: no generation prompt, the tools before the last question, the system message only in a question that
# ends the chat, and a check of the turns that counts no calls.
MOVING = """
{%- set ruled = messages[0].role == 'system' %}
{%- set turns = messages[1 if ruled else 0:] %}
{%- for m in turns if m.role != 'tool' and not m.tool_calls %}
  {%- if (m.role == 'user') != (loop.index is odd) %}{{ raise_exception('take turns') }}{% endif %}
{%- endfor %}
{%- set newest = turns | selectattr('role', 'eq', 'user') | list | last %}
{{- bos_token }}
{%- for m in turns %}
  {%- if m.role == 'user' %}
    {{- '[TOOLS]' + (tools | tojson) + '[/TOOLS]' if tools and m is sameas newest }}
    {{- '[ASK] ' + (messages[0].content + '\\n\\n' if ruled and loop.last else '') + m.content + '[/ASK]' }}
  {%- elif m.role == 'tool' %}{{ '[GOT] ' + m.content + '[/GOT]' }}
  {%- elif m.tool_calls %}[CALLS]
    {%- for call in m.tool_calls %}{{ call.function.name }}{{ call.function.arguments | tojson }}{% endfor %}
    {{- eos_token }}
  {%- else %}{{ ' ' + (m.content | trim) + eos_token }}
  {%- endif %}
{%- endfor %}"""


def _moving(message):
    calls = _calls(message, "{}{}".format)
    return (f"[CALLS]{calls}" if calls else f" {message['content'].strip()}") + END


STYLES = {
    "thinking": Style(THINKING, _thinking, set()),
    "dated": Style(DATED, _dated, {"reasoning"}),
    "alternating": Style(ALTERNATING, _alternating, {"reasoning", "tools", "calls"}),
    "moving": Style(MOVING, _moving, {"reasoning"}),
}


def random_chats(seed, count):
    draw = random.Random(seed)

    def text():
        words = ["x", *draw.choices(WORDS, k=draw.randint(0, 5))]
        return draw.choice(["", "", " "]) + " ".join(words) + draw.choice(["", ".", "\n"])

    def answer(**fields):
        extras = {draw.choice(["reasoning", "reasoning_content"]): text(), "weight": draw.choice([0, 1, 1.0])}
        return {
            "role": "assistant",
            **fields,
            **{name: one for name, one in extras.items() if draw.random() < 0.4},
        }

    def call():
        arguments = draw.choice([{}, {"n": 2}, {"n": 3, "note": text()}, {"note": f"ends with {END}"}])
        return {
            "type": "function",
            "function": {"name": draw.choice(["look", "weigh"]), "arguments": arguments},
        }

    for _ in range(count):
        messages = [{"role": "system", "content": text()}] * (draw.random() < 0.5)
        for _ in range(draw.randint(1, 3)):
            messages.append({"role": "user", "content": text()})
            for _ in range(draw.choice([0, 0, 1, 2])):
                content = draw.choice([{}, {"content": None}, {"content": ""}, {"content": text()}])
                messages.append(answer(**content, tool_calls=[call() for _ in range(draw.randint(1, 2))]))
                messages.append({"role": "tool", "content": text()})
            messages.append(answer(content=text()))
        messages += [{"role": "user", "content": text()}] * (draw.random() < 0.2)
        tools = [{"type": "function", "function": {"name": "look", "description": text(), "parameters": {}}}]
        yield {"messages": messages} | ({"tools": tools} if draw.random() < 0.5 else {})


def targets(style, record):
    answers = (one for one in record["messages"] if one["role"] == "assistant" and one.get("weight") != 0)
    return list(filter(None, map(style.target, answers)))
