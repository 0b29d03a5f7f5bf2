"""The lint of the product's structure, on small made-up trees."""

import json
import sys

import pytest

from harness import run
from harness.process import ROOT

TABLE = """# Architecture

## Imports

| Folder | Holds | May import |
|---|---|---|
| `server` | The program, and `main()` | `server/engine`, `common/*` |
| `server/engine/` | Requests | `common/base`, `include` |
| `common/base` | Helpers | |
| `common/link` | Links | `common/base` |
| `include` | The header | nothing |

## Limits

| `client` | Not a row of the table above | `server` |
"""
CLEAN = {
    "docs/internals/architecture.md": TABLE,
    "include/api.h": "#define RKV_OK 0\nstruct result { int status; };\n",
    "common/base/text.h": "int text(void);\n",
    "common/base/text.c": '#include "common/base/text.h"\nint text(void) { return 0; }\n',
    "common/link/link.h": '#include "common/base/text.h"\n',
    "server/engine/engine.h": "#include <api.h>\nint engine(void);\n",
    "server/engine/engine.c": '#include "engine.h"\nint text(void);\n'
    "int engine(void) { return text(); }\n",
    "server/main.c": '#include "server/engine/engine.h"\n#include "common/link/link.h"\n'
    "int main(void) { return engine(); }\n",
}


@pytest.fixture
def lint(folder):
    """What it says of the clean tree, with text added to some files."""

    def lint(additions, *paths, uncompiled=()):
        commands = []
        for name in {**CLEAN, **additions}:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(CLEAN.get(name, "") + additions.get(name, ""))
        for source in folder.rglob("*.c"):
            output = f"{source.relative_to(folder)}.o"
            commands.append({"file": str(source), "command": f"cc -o {output} -c {source}"})
            if source.name not in uncompiled:
                run("cc", "-c", f"-I{folder}", f"-I{folder}/include", source, "-o", folder / output)
        (folder / "compile_commands.json").write_text(json.dumps(commands))
        script = ROOT / "tests/support/dev/structure.py"
        done = run(sys.executable, script, "--root", folder, "--build", folder, *paths, check=False)
        assert (done.returncode, done.stderr) == (1 if done.stdout else 0, "")
        return done.stdout.splitlines()

    return lint


def test_a_tree_that_points_one_way_passes(lint):
    assert lint({}) == []


def test_a_cycle_of_includes_is_found_through_c_files(lint):
    additions = {f"server/{name}.h": "" for name in "abc"}
    additions |= {f"server/{a}.c": f'#include "server/{b}.h"\n' for a, b in ("ab", "bc", "ca")}
    assert lint(additions) == [
        "a cycle of includes:",
        "    server/a.c includes server/b.h",
        "    server/b.c includes server/c.h",
        "    server/c.c includes server/a.h",
    ]


@pytest.mark.parametrize("use", ["return b();", "return (int)(long)b;"], ids=["call", "address"])
def test_a_cycle_of_calls_is_found_behind_a_shared_header(lint, use):
    header = '#include "server/shared.h"\n'
    additions = {
        "server/shared.h": "int a(void);\nint b(void);\n",
        "server/a.c": header + f"int a(void) {{ {use} }}",
        "server/b.c": header + "int b(void) { return a(); }",
    }
    assert lint(additions) == [
        "a cycle of calls:",
        "    server/a.c uses b of server/b.c",
        "    server/b.c uses a of server/a.c",
    ]


def test_a_callback_is_no_cycle(lint):
    additions = {
        "server/a.c": "int b(int (*)(void));\nint a(void) { return b(a); }",
        "server/b.c": "int b(int (*back)(void)) { return back(); }",
    }
    assert lint(additions) == []


def test_a_file_that_is_not_compiled_does_not_pass(lint):
    (finding,) = lint({}, uncompiled=["main.c"])
    assert finding.startswith("server/main.c is not compiled")


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("struct result {", "tag result"),
        ("union result\n{", "tag result"),
        ("struct __attribute__((aligned(8))) result {", "tag result"),
        ("#  define RKV_OK(x) x", "macro RKV_OK"),
    ],
)
def test_a_second_definition_is_found(lint, text, name):
    assert lint({"server/x.h": text}) == [f"the {name} is defined in include/api.h and server/x.h"]


def test_what_only_looks_like_a_definition_or_an_include_passes(lint):
    text = """struct result;
struct result make(void) { return (struct result){0}; }
char quote = '"', *text = "struct result {";
/* struct result {
#define RKV_OK 1
#include "server/engine/engine.h"
*/
#ifdef FAST
#define RKV_SPEED 2
#else
#define RKV_SPEED 1
#endif
"""
    assert lint({"common/base/x.h": text}) == []


@pytest.mark.parametrize("name", ["common/link/link.h", "../../../common/link/link.h"])
def test_an_import_that_the_table_lacks_is_found(lint, name):
    assert lint({"server/engine/deep/x.h": f'#include "{name}"\n'}) == [
        "server/engine/deep/x.h includes common/link/link.h, "
        "but server/engine may not import common/link"
    ]


def test_a_folder_needs_a_row(lint):
    assert lint({"client/x.h": ""}) == ["docs/internals/architecture.md has no row for client"]


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ("## Imports", "## Layers", "has no table"),
        ("nothing", "`server/engine`", "a cycle of folders"),
        ("nothing", "`server/cache`", "server/cache, which has no row"),
        ("| `include`", "| `gone` | | |\n| `include`", "gone, which is no folder"),
    ],
)
def test_the_table_is_checked_too(lint, monkeypatch, old, new, complaint):
    monkeypatch.setitem(CLEAN, "docs/internals/architecture.md", TABLE.replace(old, new))
    assert complaint in lint({})[0]


@pytest.mark.parametrize(("path", "count"), [("server", 1), ("server/x.h", 1), ("common", 0)])
def test_named_paths_choose_the_findings(lint, path, count):
    assert len(lint({"server/x.h": "#define RKV_OK 1\n"}, path)) == count
