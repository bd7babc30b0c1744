"""Damage that keeps enough of a format's form to get past its first check."""

import re

_TOKEN = re.compile(rb'-?[0-9][0-9.]*|"[^"\n]{0,80}"|\[[^][]{0,80}\]|\{[^{}]{0,80}\}|[A-Za-z_]+')
_VALUES = [
    *(str(each).encode() for each in (0, -1, 1, 2**31, 2**32, 2**63 - 1, 2**63, -(2**63), 2**64, 10**400, 1e308)),
    *b'1e-320 1e999 NaN Infinity null true "" "x" "\\ud800" "\\u0000" [] {} [[]] [1,2] {"a":1} \xff \x1b[2J %s'.split(),
    *(b"", b"a" * 5000, b"[" * 2000),
]


def mutate(data, chance):
    data = bytearray(data)
    for _ in range(chance.choice((1, 1, 2, 4))):
        at, how = chance.randrange(len(data) + 1), chance.randrange(10)
        if how < 6 and (token := _TOKEN.search(data, at)):
            other = _TOKEN.search(data, chance.randrange(len(data))) if how == 0 else None
            data[token.start() : token.end()] = other[0] if other else chance.choice(_VALUES)
        elif how < 8:
            word = chance.choice((b"\0", b"\xff", b"\x7f", b"\x80", chance.randbytes(1))) * chance.choice((1, 4, 8))
            data[at : at + len(word)] = word
        elif how == 8:
            data[at:at] = data[chance.randrange(at + 1) : at][:200]
        else:
            del data[at : at + chance.choice((1, 20, len(data)))]
    return bytes(data)
