"""What kcdctl compiles from a tree of files is what NVRTC itself compiles from them."""

import json
import os
import random
import re
import shutil
from pathlib import Path

import pytest

from tests.client.user import finish
from tests.support.daemon import PATIENCE, wait_for
from tests.support.plain_nvrtc import PlainNvrtc

SEEDS = int(os.environ.get("KCD_TEST_TREES", "40"))

# The main file is the body of a kernel, so the PTX shows each inclusion in its order.
PRELUDE = """#define JOIN_(a, b) a##b
#define JOIN(a, b) JOIN_(a, b)
#define QUOTE_(a) #a
#define QUOTE(a) QUOTE_(a)
#define SEEN(n) asm volatile("// seen %0" ::"n"(int(n)));
#define TEXT(s) printf("%s", s);
__global__ void k() {
"""


class Project:
    """Files under `root`, whose `cuda/first` and `cuda/second` are the daemon's header folders."""

    def __init__(self, user, start_daemon, *flags):
        self.user = user
        self.root = user.folder / "tree"
        self.toolkit = [self.root / "cuda/first", self.root / "cuda/second"]
        self.write({})
        self.daemon = start_daemon(*flags, *(f"--cuda-headers={path}" for path in self.toolkit))
        user.env["KCD_ADDRESS"] = self.daemon.address
        worker = wait_for(lambda: [w.pid for w in self.daemon.status().workers if w.pid])[0]
        maps = Path(f"/proc/{worker}/maps")
        loaded = wait_for(lambda: re.search(r"/.*/libnvrtc\.so.*", maps.read_text()))
        self.nvrtc = PlainNvrtc(loaded[0])

    def write(self, files):
        """A text that starts with -> makes a symbolic link, and one with => a hard link."""
        # The sandbox knows the toolkit's folders by their inodes, so they stay.
        for folder in self.toolkit:
            folder.mkdir(parents=True, exist_ok=True)
        for path in [*self.root.iterdir(), *self.root.glob("cuda/*/*")]:
            if path.is_symlink() or path.is_file():
                path.unlink()
            elif path != self.root / "cuda":
                shutil.rmtree(path)
        for name, text in files.items():
            path = self.root / name
            path.parent.mkdir(parents=True, exist_ok=True)
            if text.startswith("->"):
                path.symlink_to(text[2:])
            elif text.startswith("=>"):
                path.hardlink_to(self.root / text[2:])
            else:
                whole = f"{PRELUDE}{text}\n}}" if name == "src/main.cu" else text
                path.write_bytes(whole.encode("latin-1"))

    def start_kcdctl(self, folders=(), options=(), root=None):
        root = root or self.root
        return self.user.start_kcdctl(
            *("compile", root / "src/main.cu", "--target=sm_80", "--ptx", "-o", "k.kcd", "--json"),
            *(word for folder in folders for word in ("-I", root / folder)),
            *(f"--option={option}" for option in options),
        )

    def compare(self, folders=(), options=()):
        """Asserts that both agree, and gives the PTX, or None if both refuse the source."""
        process = self.start_kcdctl(folders, options)
        searched = [os.path.relpath(self.root / f, self.root / "src") for f in folders]
        ptx, log = self.nvrtc.compile(
            self.root / "src/main.cu",
            ["-arch=compute_80", *(f"-I{f}" for f in (*searched, *self.toolkit)), *options],
        )
        _, errors = process.communicate(timeout=PATIENCE)
        if ptx is None:
            assert process.returncode == 1, log
            assert re.search(r"error: .*", log)[0] in errors
            return None
        assert process.returncode == 0, errors
        artifact = (self.user.folder / "k.kcd").read_bytes().decode("latin-1")
        assert seen(artifact) == seen(ptx)
        assert ptx in artifact
        return ptx


def seen(ptx):
    return re.findall(r"// seen (-?\d+)", ptx)


@pytest.fixture
def project(user, start_daemon):
    return Project(user, start_daemon)


class RandomTree:
    """Few names in many folders, so that most includes have several files to choose from."""

    FOLDERS = ("src", "src/inc", "lib", "other place", ".", "cuda/first", "cuda/second")
    NAMES = ("a.h", "b.h", "c.h", "sub/a.h", "sub/d.h")

    def __init__(self, seed):
        self.random = random.Random(seed)
        # NVRTC takes "link/../a.h" for "a.h" when it skips a header that it has seen, although they
        # are two files. Each tree therefore lacks one of the three things that this needs.
        self.lacks = self.random.choice(["folder links", "parents", "guards"])
        self.count = 0
        self.options = []
        self.files = {}
        for folder in self.FOLDERS:
            self.fill(folder)
        self.files["src/main.cu"] = "".join(self.directive() for _ in range(6))
        self.folders = self.random.choices(self.FOLDERS[:5], k=self.random.randrange(5))

    def number(self):
        self.count += 1
        return self.count

    def fill(self, folder):
        linkable = not folder.startswith("cuda")
        names = self.NAMES
        if linkable and self.files and self.lacks != "folder links" and self.random.random() < 0.4:
            target = self.random.choice(["src", "src/sub", "src/inc"])
            self.files[f"{folder}/sub"] = "->" + os.path.relpath(target, folder)
            names = self.NAMES[:3]
        for name in self.random.sample(names, self.random.randint(1, len(names))):
            plain = [path for path, text in self.files.items() if text[:2] not in ("->", "=>")]
            path = f"{folder}/{name}"
            if linkable and plain and self.random.random() < 0.2:
                target = self.random.choice(plain)
                relative = os.path.relpath(target, Path(path).parent)
                self.files[path] = self.random.choice([f"->{relative}", f"=>{target}"])
            else:
                self.files[path] = self.header()

    def header(self):
        n = self.number()
        body = f"SEEN({n})\n" + "".join(self.directive() for _ in range(self.random.randrange(4)))
        if self.lacks == "guards":
            return f"SEEN(-{n})\n#ifndef G{n}\n#define G{n}\n{body}#endif\n"
        return self.random.choice(
            [
                f"#pragma once\n{body}",
                f"#ifndef G{n}\n#define G{n}\n{body}#endif\n",
                f"#ifndef G{n}\n#ifdef F{n}\n#define G{n}\n#endif\n#define F{n}\n{body}#endif\n",
            ]
        )

    def directive(self):
        choose = self.random.choice
        ways = ["./"] if self.lacks == "parents" else ["./", "../", "sub/../", "../lib/"]
        way = choose(["", "", choose(ways)])
        name = way + choose(self.NAMES)
        operand = choose([f'"{name}"', f"<{name}>"])
        n, start = self.number(), ""
        form = self.random.randrange(10)
        if form == 0:
            start, operand = f"#define H{n} {operand}\n", f"H{n}"
        elif form == 1:
            self.options.append(f"-DH{n}={operand}")
            operand = f"H{n}"
        elif form == 2:
            start, operand = f"#define H{n} {name[:-2]}\n", f"QUOTE(JOIN(H, {n}).h)"
        elif form == 3:
            return choose(
                [
                    "// \\\n#include {}\n",
                    "/*\n#include {} */\n",
                    'TEXT(R"x()"\n#include {}\n)x")\n',
                    "#if 0\n#include <missing.h>\n#include {}\n#endif\n",
                    f"#define HAS{n}(x) __has_include(x)\n#if HAS{n}({{}})\nSEEN({n})\n#endif\n",
                ]
            ).format(operand)
        suffix = choose(["", "", "_next"])
        keyword = choose(["#include", "#include", " # /* */ include", "%:include", "#inc\\\nlude"])
        line = f"{keyword}{suffix} {operand}\n"
        if self.random.random() < 0.03:
            return start + line
        return f"{start}#if __has_include{suffix}({operand})\n{line}#else\nSEEN(-{n})\n#endif\n"


@pytest.mark.parametrize("version", ["newest", "oldest"])
def test_random_trees_of_headers_compile_to_what_nvrtc_makes(user, start_daemon, request, version):
    flags = ("--nvrtc", request.getfixturevalue("old_nvrtc")) if version == "oldest" else ()
    project = Project(user, start_daemon, *flags)
    accepted = 0
    for seed in range(SEEDS):
        print("seed", f"{version} {seed}")
        tree = RandomTree(f"{version} {seed}")
        project.write(tree.files)
        accepted += project.compare(tree.folders, tree.options) is not None
    assert accepted > SEEDS // 2


@pytest.mark.parametrize("directive", ["#include <m.h>", "#include_next <m.h>"])
def test_a_header_can_wrap_the_toolkits_header_of_its_name(project, directive):
    project.write(
        {
            "src/main.cu": '#include "m.h"',
            "src/m.h": f"#pragma once\nSEEN(1)\n{directive}",
            "cuda/second/m.h": "SEEN(2)",
        }
    )
    assert seen(project.compare()) == ["1", "2"]


def test_the_toolkit_includes_a_projects_header_only_through_an_include_folder(project):
    project.write(
        {
            "src/main.cu": '#include "config.h"\n#include <outer.h>',
            "src/config.h": "SEEN(1)",
            "lib/config.h": "SEEN(2)",
            "cuda/first/outer.h": '#include "config.h"',
            "cuda/second/config.h": "SEEN(3)",
        }
    )
    assert seen(project.compare()) == ["1", "3"]
    assert seen(project.compare(["lib"])) == ["1", "2"]


def test_macros_of_the_compiler_and_of_later_headers_can_name_a_file(project):
    project.write(
        {
            "src/main.cu": "#include QUOTE(JOIN(arch/sm_, __CUDA_ARCH__).h)\n#include NEXT",
            "src/arch/sm_800.h": "#define NEXT <deep/er/last.h>",
            "lib/deep/er/last.h": "SEEN(7)",
        }
    )
    assert seen(project.compare(["lib"])) == ["7"]


def test_literals_keep_their_bytes_and_files_their_names(project):
    project.write(
        {
            "src/main.cu": 'TEXT("\xe9") TEXT(__FILE__)\n#include "d/../d/a.h"\n#include <b.h>\n'
            f'#include "{project.root}/c.h"\n#include "empty.h"',
            "src/d/a.h": '// \r SEEN(1)\nTEXT("\xff\x80") TEXT(R"(\r\n\r)") TEXT(__FILE__) // \0',
            "src/my inc/b.h": 'TEXT("\xc3\xa9") TEXT(__FILE__)',
            "src/empty.h": "",
            "c.h": "TEXT(__FILE__)",
        }
    )
    assert project.compare(["src/my inc"])


def test_the_clock_may_be_named_wherever_it_does_not_reach_the_module(project):
    project.write(
        {
            "src/main.cu": '#include "a.h"\n#ifdef STAMP\nTEXT(__DATE__)\n#endif\n'
            '#define UNUSED __TIME__\nTEXT("__DATE__") // __TIME__\nTEXT(QUOTE_(__TIME__))\n'
            "#ifdef __DATE__\nSEEN(sizeof(__DATE__ __TIME__))\n#endif\n"
            "#ifdef __TIMESTAMP__\nTEXT(__TIMESTAMP__)\n#endif",
            "src/a.h": '#pragma message("built at " __TIME__)',
        }
    )
    assert project.compare(options=["-DWHEN=__DATE__"])


def test_a_module_that_would_hold_the_time_is_refused_with_the_file_and_the_cure(project):
    for place, text in [
        ("src/a.h", "TEXT(__DATE__)"),
        ("src/a.h", "TEXT(JOIN(__TI, ME__))"),
        ("src/a.h", "static_assert(__DATE__[7] == '2', \"\");"),
        ("cuda/first/a.h", "SEEN(__TIME__[0])"),
    ]:
        project.write({"src/main.cu": '#include "a.h"', place: text})
        errors = finish(project.start_kcdctl(), 1)
        assert re.search(r"a\.h.* depends on __DATE__ or __TIME__.* macro of your own", errors)


def test_moving_a_project_or_adding_other_files_costs_no_compile(project, user):
    project.write(
        {
            "src/main.cu": '#include QUOTE(../top.h)\n#include <l.h>\n#include "same.h"',
            "top.h": "TEXT(__FILE__)",
            "lib/l.h": "#pragma once\nTEXT(__FILE__)",
            "src/same.h": "->../lib/l.h",
        }
    )
    moved = shutil.copytree(project.root, user.folder / "far/away/copy", symlinks=True)
    for name in ("src/new.h", "lib/new.h"):
        (moved / name).touch()
    first, second = (
        json.loads(finish(project.start_kcdctl(["lib"], ["-lineinfo"], root)))["sha256"]
        for root in (project.root, moved)
    )
    assert first == second
    assert project.daemon.status().compiles == 1


def test_a_project_can_shadow_headers_of_the_real_toolkit(user, daemon):
    folders = daemon.status().header_folders
    if not folders:
        pytest.skip("there are no headers beside this NVRTC")
    user.env["KCD_ADDRESS"] = daemon.address
    (user.folder / "lib").mkdir()
    for name, text in {
        "main.cu": '#include "math_constants.h"\n#include <cuda_fp16.h>\n'
        "#include <cuda/std/cstdint>\n__device__ int x = int(CUDART_PI_F) * MINE * THEIRS;",
        "math_constants.h": "#include <math_constants.h>\n#define MINE 1000",
        "lib/cuda_fp16.hpp": "#include_next <cuda_fp16.hpp>\n#define THEIRS 7",
    }.items():
        (user.folder / name).write_text(text)
    # The toolkit's header finds the file beside it, and only <> finds the project's.
    compiling = ("compile", "main.cu", "--target=sm_80", "--ptx", "-I", "lib", "-o", "k.kcd")
    assert '"THEIRS" is undefined' in user.refusal(*compiling)
    (user.folder / "lib/nv").mkdir()
    (user.folder / "lib/nv/target").write_text("#include_next <nv/target>\n#define THEIRS 7")
    user.kcdctl(*compiling)
    assert b"x = 21000;" in (user.folder / "k.kcd").read_bytes()


def test_kcdctl_warns_when_it_cannot_see_what_the_toolkit_includes(project):
    project.write({"src/main.cu": "#include <a.h>", "cuda/first/a.h": "", "lib/b.h": ""})
    project.toolkit[1].rmdir()
    for folders, warns in [([], False), (["lib"], True)]:
        _, errors = project.start_kcdctl(folders).communicate(timeout=PATIENCE)
        assert ("cannot be read from here" in errors) == warns
