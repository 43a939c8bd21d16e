"""The manual's commands, requests and links. tests/gpu/test_manual.py runs its Python."""

import ast
import json
import re
import shutil

import pytest

from tests.client.conftest import user  # noqa: F401
from tests.support import manual
from tests.support.daemon import BUILD_DIR, SOURCE_DIR, example

NOT_RUN = {
    # They build kcd, run these tests, or need a GPU.
    "README.md": ["scripts/quickstart", "scripts/test"],
    "performance.md": ["scripts/gpu test"],
    # They need root. tests/e2e/under_systemd runs them.
    "daemon.md": ["scripts/package", "[Service]", "openssl rand"],
}
NOT_COMPARED = {
    # tests/client/test_mask.py compares it.
    "attention.md": ["sparsity"],
}


def claims(function):
    """The arguments of each call of that function."""
    for path in SOURCE_DIR.glob("tests/**/*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Call) and ast.unparse(node.func) == function:
                yield [ast.literal_eval(each) for each in node.args]


def untested(blocks, function, excuses):
    excused = [(page, words) for page, each in excuses.items() for words in each]
    tested = [*claims(function), *excused]
    return [
        (page, text)
        for page in manual.PAGES
        for text in blocks(page)
        if not any(page == where and words in text for where, words in tested)
    ]


def test_every_example_is_run_by_a_test():
    assert untested(manual.examples, "manual.example", NOT_RUN) == []


def test_every_output_is_compared_by_a_test():
    assert untested(manual.outputs, "manual.output", NOT_COMPARED) == []


def anchors(path):
    prose = re.sub(r"^```.*?^```", "", path.read_text(), flags=re.M | re.S)
    headings = re.findall(r"^#+ (.*)", prose, re.M)
    return [re.sub(r"[^\w\- ]", "", each.lower()).replace(" ", "-") for each in headings]


def test_every_link_leads_somewhere_and_the_readme_lists_every_page():
    broken = []
    for page in (*manual.PAGES.values(), SOURCE_DIR / "CHANGELOG.md"):
        for file, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
            path = page.parent / file if file else page
            if not path.exists() or (anchor and anchor not in anchors(path)):
                broken.append((page.name, file, anchor))
    assert broken == []
    readme = manual.PAGES["README.md"].read_text()
    assert [page for page in manual.PAGES if f"(docs/{page})" not in readme] == ["README.md"]


def test_every_page_that_the_code_names_exists():
    parts = ("base", "cache", "client", "daemon", "kernels", "proto", "scripts")
    files = [path for part in parts for path in (SOURCE_DIR / part).rglob("*") if path.is_file()]
    missing = [
        (path.name, page)
        for path in files
        if path.suffix != ".pyc"
        for page in re.findall(r"(?:docs|doc/kcd)/([\w-]+\.md)", path.read_text(errors="replace"))
        if page not in manual.PAGES
    ]
    assert missing == []


@pytest.fixture
def shell(user):  # noqa: F811
    """Runs a script as in the root of a checkout that has been built, but on smaller tensors."""
    for path in shutil.copytree(SOURCE_DIR / "examples", user.folder / "examples").iterdir():
        path.write_text(path.read_text().replace("16384", "64"))
    (user.folder / "build").symlink_to(BUILD_DIR)
    return user.shell


def test_kcdctl_compiles_and_inspects_attention_without_a_gpu(shell):
    shell("kcdctl compile examples/alibi.json --target sm_90a -o alibi.kcd")
    assert "attention_forward" in shell("kcdctl inspect alibi.kcd")


def test_kcdctl_compiles_inspects_and_runs(shell, user):  # noqa: F811
    user.plug_in_gpus()
    assert " mean " in shell(manual.example("clients.md", "kcdctl inspect"))


def test_kcdctl_runs_on_the_host(shell):
    assert " mean " in shell(manual.example("programs.md", "kcdctl run"))


def test_kcdctl_compiles_a_source_file(shell, user):  # noqa: F811
    (user.folder / "third_party").mkdir()
    (user.folder / "third_party/tile.h").write_text("constexpr int kTile = 8;")
    (user.folder / "gemm.cu").write_text(
        '#include "tile.h"\n'
        "template <int kN> __global__ void gemm(int* x) { *x = kN * kTile * STAGES; }"
    )
    shell(manual.example("cuda-source.md", "gemm.cu"))
    assert "gemm<128>" in user.kcdctl("inspect", "gemm.kcd")


def test_a_misspelt_field_is_refused_as_shown(user):  # noqa: F811
    (user.folder / "k.json").write_text(
        '{\n  "tensors": [{"name": "x", "dtype": "float32", "shpae": [64]}]\n}'
    )
    assert user.refusal("compile", "k.json") == manual.output("clients.md", "shpae")


def test_an_unknown_name_is_refused_as_shown(user):  # noqa: F811
    request = example("causal.json", attention={"mask_mod": "q_idx >= kv_indx"})
    shown = manual.output("expressions.md", "kv_indx")
    assert user.refusal("compile", user.write("k.json", request)).endswith(shown)


def test_a_fault_is_reported_as_shown(user):  # noqa: F811
    request = {
        "target": "host",
        "tensors": [
            {"name": "table", "dtype": "float32", "shape": [1]},
            {"name": "i", "dtype": "int64", "shape": [4]},
        ],
        "pointwise": {"code": "out = table[i]", "outputs": ["out"]},
    }
    shown = manual.output("expressions.md", "out of range")
    assert user.refusal("run", user.write("k.json", request)).endswith(shown)


def test_a_kernel_that_a_bundle_lacks_is_refused_as_shown(user):  # noqa: F811
    request = {
        "tensors": [{"name": "x", "dtype": "float32", "shape": [64]}],
        "pointwise": {"code": "out = 2 * x", "outputs": ["out"]},
    }
    bundle = user.folder / "model.kcdb"
    user.kcdctl("bundle", "export", bundle, user.write("k.json", request), "--target", "sm_90a")
    user.env.update(KCD_BUNDLE=bundle, KCD_BUNDLE_ONLY=1)
    user.write("k.json", request | {"target": "sm_80"})
    error = user.shell("""python -c 'import kcd; kcd.load("k.json")'""", 1)
    shown = manual.output("tuning-and-bundles.md", "is not in the bundle")
    assert error.endswith(shown.replace("/srv/model.kcdb", str(bundle)))


def test_what_needs_a_gpu_to_run_compiles_without_one(daemon, schema):
    request = example("alibi.json") | {"target": "sm_90a"}
    mod = {"score_mod": manual.example("expressions.md", "A score mod")}
    paged = json.loads(manual.example("attention.md", '"sequences"')) | {"target": "sm_90a"}
    requests = [request, request | {"attention": mod}, paged]
    for text in (
        manual.example("attention.md", "build_block_mask"),
        manual.example("cuda-source.md", "saxpy"),
    ):
        fields = ast.parse(text).body[0].value.args[0]
        requests.append(eval(ast.unparse(fields)) | {"target": "sm_90a"})
    for each in requests:
        assert schema.artifact(daemon.compile(each)).modules


def test_the_cpp_examples_build_and_launch(shell, user):  # noqa: F811
    include, _, call = manual.example("clients.md", "kernel.Call").partition("\n")
    request = {
        "target": "host",
        "tensors": [{"name": "x", "dtype": "bfloat16", "shape": [64, 64]}],
        "scalars": [{"name": "scale", "dtype": "float32"}],
        "pointwise": {"code": "out = x * scale", "outputs": ["out"]},
    }
    (user.folder / "main.cc").write_text(f"""{include}
        #include <cstdio>
        int main() {{
          const char* request_json = R"({json.dumps(request)})";
          const int64_t rows = 1, columns = 1;
          uint16_t x[] = {{0x3f80}}, next_x[] = {{0x4000}}, out[1];
          void* stream = nullptr;
          {call}
          std::printf("%x ", *out);
          const std::vector<kcd::Operand> operands = {{
              kcd::Tensor("x", "bfloat16", x, {{1, 1}}),
              kcd::Tensor("out", "bfloat16", out, {{1, 1}}), kcd::Scalar("scale", 1.0)}};
          {manual.example("clients.md", "kernel.Bind")}
          std::printf("%x", *out);
        }}""")
    (user.folder / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.22)\nproject(app CXX)\nadd_executable(app main.cc)\n"
        + manual.example("clients.md", "find_package")
    )
    shell("cmake --install build/client --prefix prefix")
    shell("cmake -S . -B app -DCMAKE_PREFIX_PATH=$PWD/prefix && cmake --build app")
    # 1.5 and 4, in bfloat16.
    assert shell("app/app") == "3fc0 4080"
