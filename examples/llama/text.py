"""From tokens to text as they come."""

from collections.abc import Iterable, Iterator
from os.path import commonprefix

from tokenizers import Tokenizer


def stream_text(tokenizer: Tokenizer, prompt: list[int], new: Iterable[int]) -> Iterator[str]:
    """The text that each new token adds. It depends on the others, so all are decoded together."""
    tokens = list(prompt)
    shown = text = tokenizer.decode(tokens, skip_special_tokens=False)
    for token in new:
        tokens.append(token)
        text = tokenizer.decode(tokens, skip_special_tokens=False)
        # The next token may complete the last character.
        whole = text.rstrip("\N{REPLACEMENT CHARACTER}")
        if piece := unseen(whole, shown):
            shown = whole
            yield piece
    yield unseen(text, shown)


def unseen(text: str, shown: str) -> str:
    # The text can shrink: some decoders replace a whole run of bytes while its end is missing.
    return text[len(shown if text.startswith(shown) else commonprefix([text, shown])) :]
