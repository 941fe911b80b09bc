"""Small chat templates, each with a habit of some real one, and the messages to feed them."""

HEADER = "<|im_start|>assistant\n"
_ASK = "{% if add_generation_prompt %}" + HEADER + "{% endif %}"
_CALLS = "{% for call in m.tool_calls or [] %}<call>{{ call.function | tojson }}</call>{% endfor %}"
_TOOLS = "{% if tools %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>\n{% endif %}"


def turns(body, end="<|im_end|>"):
    turn = "<|im_start|>{{ m.role }}\n" + body + end + "{{ '\\n' }}"
    return "{% for m in messages %}" + turn + "{% endfor %}"


PLAIN = turns("{{ m.content }}") + _ASK
WITH_TOOLS = _TOOLS + turns("{{ m.content }}" + _CALLS) + _ASK
TRIMMING = "{{ bos_token }}" + turns("{{ m.content | trim }}") + _ASK
ALWAYS_ASKING = turns("{{ m.content }}") + HEADER + "\n"
DATED = "Today is {{ strftime_now('%d %b %Y') }}.\n" + PLAIN
SWITCHED = turns("{{ m.content.replace('/quiet', '').rstrip() }}") + _ASK
GENERATION_TAGS = turns("{% generation %}{{ m.content }}{% endgeneration %}") + _ASK
NUMBERED = (
    "{% for m in messages %}{{ m.role }} {{ loop.index }}:\n{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}assistant {{ messages | length + 1 }}:\n{% endif %}"
)
REWRITING = turns("{{ m.content | reverse }}") + _ASK
CALLS_END_OTHERWISE = (
    turns("{{ m.content }}" + _CALLS, "{{ '<|eom|>' if m.tool_calls else '<|im_end|>' }}")
    + HEADER
    + "\n"
)

# No header for answers. Tools go before the last question, and the system message into it, but
# only while it is unanswered.
BRACKETS = """\
{{- bos_token }}
{%- set questions = messages | selectattr("role", "eq", "user") | list %}
{%- for m in messages if m.role != "system" %}
  {%- if m.role == "user" %}
    {%- if tools and m == questions[-1] %}[TOOLS]{{ tools | tojson }}[/TOOLS]{% endif %}
    {{- "[Q]" }}
    {%- if loop.last and messages[0].role == "system" %}{{ messages[0].content }}. {% endif %}
    {{- m.content }}[/Q]
  {%- elif m.role == "tool" %}[R]{{ m.content }} for {{ m.tool_call_id }}[/R]
  {%- else %}{{ m.content }}CALLS{{ eos_token }}
  {%- endif %}
{%- endfor %}""".replace("CALLS", _CALLS)

# Only the last answer keeps its reasoning, and has an empty block if it has none.
THINKING = r"""
{%- for m in messages %}
  {%- set reasoning, _, said = m.content.rpartition("</think>") %}
  {%- set reasoning = m.reasoning_content or reasoning.split("<think>")[-1] %}
  {{- "<|im_start|>" + m.role + "\n" }}
  {%- if m.role == "assistant" and loop.last %}<think>{{ reasoning.strip() }}</think>{% endif %}
  {{- said.lstrip() + "<|im_end|>\n" }}
{%- endfor %}
{%- if add_generation_prompt %}
  {{- "<|im_start|>assistant\n" + ("<think></think>" if enable_thinking is false else "") }}
{%- endif %}"""


def system(content):
    return {"role": "system", "content": content}


def user(content):
    return {"role": "user", "content": content}


def answer(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def call(name, arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def result(content):
    return {"role": "tool", "content": content, "tool_call_id": "call7"}


# The prompt opens a reasoning block, and finished answers lose their reasoning, as in DeepSeek-R1.
OPEN_THINK = (
    turns("{{ m.content.split('</think>')[-1] }}" + _CALLS)
    + "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n<think>\\n' }}{% endif %}"
)

# Nothing ends a turn but the start of the next, as in GLM.
NO_END = (
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}" + _CALLS + "{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)

# One token ends the reasoning and earlier answers, and another the last answer, as in gpt-oss.
CHANNELS = """\
{%- for m in messages %}<|{{ m.role }}|>
  {%- if m.thinking and loop.last %}(think){{ m.thinking }}<|eom|><|assistant|>{% endif %}
  {{- m.content }}CALLS
  {%- set is_final = loop.last and m.role == "assistant" %}
  {{- "<|call|>" if m.tool_calls else "</s>" if is_final else "<|eom|>" }}
{%- endfor %}
{%- if add_generation_prompt %}<|assistant|>{% endif %}""".replace("CALLS", _CALLS)

# Plain text, with no token anywhere.
TRANSCRIPT = (
    "{% for m in messages %}{{ m.role }}: {{ m.content + '\\n\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)

# An answer shows its calls or its text but never both, as in Llama 3.1.
CALLS_OR_TEXT = _TOOLS + turns("{{ '' if m.tool_calls else m.content }}" + _CALLS) + _ASK
