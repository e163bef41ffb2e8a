"""What each provider and trainer calls the pieces of a chat. To read one more spelling, add it to a table here.

Names are in snake case, and `normalised` brings a row's own to that: `toolUseId` is `tool_use_id`.
"""

import re
from functools import lru_cache

from minitune.data.files.record import folded


@lru_cache(maxsize=1024)
def normalised(name: str) -> str:
    return folded(re.sub(r"(?<=[a-z])(?=[A-Z])|[-.]", "_", name))


# The columns of a row.
CHAT_COLUMNS = ("messages", "conversations", "conversation")
GEMINI_CHAT_COLUMN = "contents"  # it counts only if it holds turns, since plain text goes by this name too
SYSTEM_COLUMNS = ("system", "system_prompt", "system_instruction", "systeminstruction")
TOOLS_COLUMNS = ("tools", "functions", "tool_config", "toolconfig")
PAIR_COLUMNS = (
    ("chosen", "rejected"),
    ("chosen_messages", "rejected_messages"),
    ("response_chosen", "response_rejected"),
    ("chosen_response", "rejected_response"),
    ("preferred_output", "non_preferred_output"),
    ("messages", "rejected_response"),
    ("messages", "rejected_messages"),
    ("response", "rejected_response"),
)
# A prompt's column -> those of its answer. Alpaca's `input`, or Dolly's `context`, follows an instruction.
ANSWER_COLUMNS = {"prompt": ("completion", "response"), "instruction": ("output", "response")}
INPUT_COLUMNS = ("input", "context")
PAIR_PROMPT_COLUMNS = ("prompt", "instruction", "question", "query", "input")
REASONING_COLUMNS = ("reasoning", "reasoning_content", "thinking")
# What such a column may hold in place of any reasoning.
SWITCH_WORDS = ("on", "off", "true", "false", "yes", "no", "none", "low", "medium", "high")
EXPECTED_COLUMNS = ("expected", "answer", "ground_truth", "reward_model.ground_truth", "solution")
IMAGE_COLUMNS = ("image", "images", "image_url", "image_path")
MEDIA_COLUMNS = (*IMAGE_COLUMNS, "video", "videos", "audio", "audios")
LABEL_COLUMNS = ("label", "kto_tag")

# KTO's labels. Spreadsheets write true and false in the user's own language.
GOOD_LABELS = ["true", "1", "yes", "y", "good", "up", "thumbs_up", "👍", "like", "positive", "desirable", "chosen"]
GOOD_LABELS += ["correct", "pass", "wahr", "vrai", "verdadero", "verdadeiro", "vero", "waar"]
BAD_LABELS = ["false", "0", "-1", "no", "n", "bad", "down", "thumbs_down", "👎", "dislike", "negative", "undesirable"]
BAD_LABELS += ["rejected", "incorrect", "fail", "falsch", "faux", "falso", "onwaar"]

# Who speaks. A call or a piece of reasoning may be written as a turn of its own.
CALL_SPEAKERS = ("function_call", "tool_call", "tool_use")
REASONING_SPEAKERS = ("reasoning", "thinking")
ROLES = {
    **dict.fromkeys(["system", "developer", "system_message"], "system"),
    **dict.fromkeys(["user", "human", "prompter", "human_message"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "chat_gpt", "model", "bot", "chatbot"], "assistant"),
    **dict.fromkeys(["ai", "aimessage", *CALL_SPEAKERS, *REASONING_SPEAKERS], "assistant"),
    **dict.fromkeys(["tool", "function", "observation", "ipython", "tool_message"], "tool"),
    **dict.fromkeys(["tool_response", "tool_result", "function_response", "function_call_output"], "tool"),
}

# The keys of a message.
ROLE_KEYS = ("role", "from")
OTHER_ROLE_KEYS = ("speaker", "sender", "author")  # beside a role, these are only a name
PLAIN_TYPES = ("message", "text", "chat", "constructor")  # any other `type` says who speaks
MESSAGE_WRAPPERS = ("choices", "message", "data", "kwargs", "additional_kwargs")  # what they hold is the message's
CONTENT_KEYS = ("content", "value", "text", "parts", "message", "refusal")
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking", "thought", "reasoning_details", "thinking_blocks")
CALLS_KEYS = ("tool_calls", "function_call", "function_calls")
WEIGHT_KEYS = ("weight", "loss", "loss_weight", "loss_scale", "loss_mask", "train", "training", "trainable")
INVERSE_WEIGHT_KEYS = ("masked",)

# One object for a question and its answer: {"human": "Hi", "assistant": "Hello"}.
EXCHANGE_PROMPT_KEYS = ("human", "user", "input", "query", "prompt", "question", "instruction")
EXCHANGE_ANSWER_KEYS = ("assistant", "gpt", "bot", "ai", "output", "response", "completion", "answer")

# The parts of a message's content, by their `type`, or with no type, by their key.
PART_KINDS = {
    **dict.fromkeys(["text", "input_text", "output_text", "refusal"], "text"),
    **dict.fromkeys(["reasoning", "thinking", "reasoning_content", "reasoning_text"], "reasoning"),
    **dict.fromkeys(["summary_text", "reasoning_summary"], "reasoning"),
    **dict.fromkeys(["redacted_thinking", "redacted_content", "reasoning_encrypted"], "encrypted"),
    **dict.fromkeys(["tool_call", "tool_use", "function_call"], "call"),
    **dict.fromkeys(["tool_result", "tool_response", "function_response"], "reply"),
    **dict.fromkeys(["image", "image_url", "input_image"], "image"),
    **dict.fromkeys(["audio", "input_audio", "video"], "media"),
    **dict.fromkeys(["document", "input_file", "inline_data", "file_data"], "media"),
    "json": "json",
    "cache_point": "nothing",
}
PART_VALUE_KEYS = ("text", "value", "content")
IMAGE_KEYS = ("image", "image_url", "url", "path")
PART_FLAGS = ("thought", "thought_signature", "cache_control", "annotations", "citations")

# The keys of a tool call, and of a tool's reply.
CALL_WRAPPERS = ("function", *CALL_SPEAKERS)
NAME_KEYS = ("name", "tool_name")
ARGUMENTS_KEYS = ("arguments", "parameters", "args", "input")
CALL_ID_KEYS = ("tool_call_id", "tool_use_id", "call_id")
REPLY_KEYS = (*CONTENT_KEYS, "output", "result", "response")

# The keys of a tool's description.
TOOL_LISTS = ("tools", "function_declarations")
SCHEMA_KEYS = ("input_schema", "parameters_json_schema")

# What logs record about a message. None of it is for the model to read or write.
HARMLESS_ENDINGS = ("_id", "_at", "_time", "_ms", "_count", "_tokens", "_metadata", "_signature", "_version")
HARMLESS_KEYS = frozenset(
    """
    id uuid index idx turn turn_identifier object lc example speaker sender author
    timestamp time date datetime created updated latency duration
    model provider system_fingerprint service_tier temperature top_p seed
    usage tokens token_counter cost logprobs prompt_filter_results content_filter_results safety_ratings
    finish_reason native_finish_reason stop_reason stop_sequence end_turn eot status state is_error
    metadata meta provider_specific_fields provider_options provider_data artifact caller
    annotations citations cache_control signature encrypted_content format content_type
    language lang country header hashed_ip redacted toxic rating score feedback
    """.split()  # noqa: SIM905
)
