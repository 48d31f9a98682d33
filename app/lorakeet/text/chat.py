"""Messages to token ids, through the model's chat template.

The ids are transformers', with one difference: only the template can write a control token. One that a message spells
out stays text. So the template's control tokens are swapped for aliases that no user can know, and the result goes to
a tokenizer that knows the aliases and reads the real spellings as ordinary text.
"""

import json
import re
import secrets
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import AddedToken

from lorakeet.errors import InvalidInputError, StartupError
from lorakeet.text.files import TokenizerFiles


class ChatTemplate:
    def __init__(self, source: str, files: TokenizerFiles) -> None:
        try:
            self._template = _sandbox().from_string(source, globals=files.named_tokens)
        except TemplateError as error:
            raise StartupError(
                f"The chat template is not valid: {error}. Give another with --chat-template."
            ) from error
        self._backend = files.load()
        self._backend.encode_special_tokens = True
        self._aliases: dict[str, str] = {}
        self._real_ids: dict[int | None, int] = {}
        self._add_aliases()
        self._quote = secrets.token_hex(8)  # stands before each control token that a message spells
        controls = "|".join(map(re.escape, sorted(self._aliases, key=len, reverse=True))) or "(?!)"
        self._before_control = re.compile(f"(?={controls})")
        self._unquoted_control = re.compile(f"(?<!{self._quote})(?:{controls})")

    def encode(self, messages: Sequence[Mapping[str, str]], switches: Mapping[str, bool]) -> list[int]:
        quoted = [{key: self._before_control.sub(self._quote, text) for key, text in m.items()} for m in messages]
        variables = {"messages": quoted, "tools": None, "documents": None}
        for name in switches.keys() & {*variables, "continue_final_message"}:
            raise InvalidInputError(f"chat_template_kwargs cannot set {name}.", "chat_template_kwargs")
        try:
            text = self._template.render({"add_generation_prompt": True, **switches, **variables})
        except Exception as error:  # a template is a program, and can fail in any way
            raise InvalidInputError(f"The chat template refused the messages: {error}", "messages") from error
        text = self._unquoted_control.sub(lambda match: self._aliases[match[0]], text).replace(self._quote, "")
        ids = self._backend.encode_batch_fast([text], add_special_tokens=False)[0].ids
        return [self._real_ids.get(token, token) for token in ids]

    def _add_aliases(self) -> None:
        secret = secrets.token_hex(8)
        controls = {token: each for token, each in self._backend.get_added_tokens_decoder().items() if each.special}
        aliases = {
            token: AddedToken(f"<{secret}:{token}>", lstrip=each.lstrip, rstrip=each.rstrip, normalized=False)
            for token, each in controls.items()
        }
        self._backend.add_tokens(list(aliases.values()))
        for token, alias in aliases.items():
            self._aliases[controls[token].content] = alias.content
            self._real_ids[self._backend.token_to_id(alias.content)] = token


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's words for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012  (Jinja declares it as an instance attribute)

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _sandbox() -> ImmutableSandboxedEnvironment:
    """Jinja with the switches and functions that chat templates are written for."""

    def raise_exception(message: str) -> NoReturn:
        raise TemplateError(message)

    def to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
        return json.dumps(value, ensure_ascii=ensure_ascii, **options)

    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
    )
    sandbox.filters["tojson"] = to_json
    sandbox.globals.update(raise_exception=raise_exception, strftime_now=lambda form: datetime.now().strftime(form))
    return sandbox
