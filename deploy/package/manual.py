"""Writes man pages and shell completion from the commands themselves: `manual.py PREFIX/share`."""

import gzip
import inspect
import sys
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path

import click
from click.shell_completion import BashComplete, FishComplete, ZshComplete

from gitmd.cli.main import main as gitm
from gitmd.daemon.main import main as gitmd

PROGRAMS = (("gitm", 1, gitm), ("gitmd", 8, gitmd))
SHELLS = {
    "bash-completion/completions/{}": BashComplete,
    "zsh/site-functions/_{}": ZshComplete,
    "fish/vendor_completions.d/{}.fish": FishComplete,
}


def _roff(text: str) -> str:
    text = " ".join(text.replace("\b", "").split())
    for plain, escaped in (("\\", r"\e"), ("-", r"\-"), ("'", r"\(aq"), ("`", r"\(ga"), ('"', r"\(dq")):
        text = text.replace(plain, escaped)
    return r"\&" + text


def _describe(context: click.Context) -> Iterator[str]:
    command = context.command
    usage = _roff(" ".join((context.command_path, *command.collect_usage_pieces(context))))
    yield from (f".SS {usage}",) if context.parent else (".SH SYNOPSIS", f".B {usage}", ".SH DESCRIPTION")
    for paragraph in inspect.cleandoc(command.help or "").partition("\f")[0].split("\n\n"):
        yield from (".PP", _roff(paragraph))
    for parameter in command.params:
        if isinstance(parameter, click.Option) and (record := parameter.get_help_record(context)):
            yield from (".TP", f".B {_roff(record[0])}", _roff(record[1]))
    if isinstance(command, click.Group):
        yield from () if context.parent else (".SH COMMANDS",)
        for name in command.list_commands(context):
            if (inner := command.get_command(context, name)) and not inner.hidden:
                yield from _describe(click.Context(inner, context, name))


def page(name: str, section: int, command: click.Command) -> str:
    others = ", ".join(f"{other}({number})" for other, number, _ in PROGRAMS if other != name)
    lines = (
        f'.TH {name.upper()} {section} "" "gitm {version("gitm")}"',
        *(".ad l", ".nh", ".SH NAME", rf"{name} \- {_roff(command.get_short_help_str(200))}"),
        *_describe(click.Context(command, info_name=name)),
        *(".SH SEE ALSO", f"{others}, srun(1), and the manual in /usr/share/doc/gitm."),
    )
    return "\n".join(lines) + "\n"


def main(share: Path) -> None:
    for name, section, command in PROGRAMS:
        files = {f"man/man{section}/{name}.{section}.gz": gzip.compress(page(name, section, command).encode(), mtime=0)}
        for pattern, shell in SHELLS.items():
            files[pattern.format(name)] = shell(command, {}, name, f"_{name.upper()}_COMPLETE").source().encode()
        for path, content in files.items():
            (share / path).parent.mkdir(parents=True, exist_ok=True)
            (share / path).write_bytes(content)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
