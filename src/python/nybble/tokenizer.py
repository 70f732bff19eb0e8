"""What `get_tokenizer()` returns."""

import json
from collections.abc import Iterable
from typing import Any, Literal, overload

from nybble import _native
from nybble._requests import Conversation, to_json


class Tokenizer:
    """The engine's own tokenizer, under the names that transformers uses."""

    def __init__(self, engine: _native.Engine) -> None:
        self._engine = engine
        facts = json.loads(engine.describe_tokenizer())
        self._size: int = facts["size"]
        self.name_or_path: str = facts["folder"]
        self.bos_token: str | None = facts["bos_token"]
        self.eos_token: str | None = facts["eos_token"]
        self.pad_token: str | None = facts["pad_token"]
        self.bos_token_id: int | None = facts["bos_token_id"]
        self.eos_token_id: int | None = facts["eos_token_id"]
        self.pad_token_id: int | None = facts["pad_token_id"]

    def __len__(self) -> int:
        return self._size

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return self._engine.encode(to_json({"prompt": text, "add_special_tokens": add_special_tokens}))

    def decode(self, token_ids: int | Iterable[int], skip_special_tokens: bool = False) -> str:
        plain: Any = token_ids.tolist() if hasattr(token_ids, "tolist") else token_ids
        return self._engine.decode([plain] if isinstance(plain, int) else list(map(int, plain)), skip_special_tokens)

    def batch_decode(self, sequences: Iterable[Iterable[int]], skip_special_tokens: bool = False) -> list[str]:
        return [self.decode(token_ids, skip_special_tokens) for token_ids in sequences]

    @overload
    def apply_chat_template(self, conversation: Conversation, *, tokenize: Literal[False], **options: Any) -> str: ...
    @overload
    def apply_chat_template(
        self, conversation: Conversation, *, tokenize: Literal[True] = True, **options: Any
    ) -> list[int]: ...

    def apply_chat_template(self, conversation: Conversation, *, tokenize: bool = True, **options: Any) -> Any:
        """The prompt that `LLM.chat` makes. Only as ids does it keep a message's special tokens from being markup.

        The options are `add_generation_prompt`, `continue_final_message`, `tools`, `documents`, `chat_template` and the
        template's own variables.
        """
        body = {name: options.pop(name, None) for name in ("continue_final_message", "tools", "documents")}
        body["add_generation_prompt"] = options.pop("add_generation_prompt", False)
        body["template"] = options.pop("chat_template", None)
        if options.get("return_dict") is False:
            del options["return_dict"]
        ids = self._engine.encode(to_json(body | {"messages": conversation, "chat_template_kwargs": options}))
        return ids if tokenize else self.decode(ids)
