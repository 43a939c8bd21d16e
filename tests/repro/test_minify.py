import ast
import json
import random
import re
import signal

import pytest

from tests.client.user import finish
from tests.repro.support import code_in, files_in, fused, long_source
from tests.support.daemon import is_running, source, wait_for

EMPTY_REPRO = '# kcd repro, format 1\n# checksum: edited\nrequest { target: "host" }\n# end\n'


def operations_in(code):
    kinds = (ast.BinOp, ast.UnaryOp, ast.Call, ast.Compare, ast.IfExp, ast.BoolOp, ast.Subscript)
    return sum(isinstance(node, kinds) for node in ast.walk(ast.parse(code)))


def long_expression(faulty, seed):
    """50 operations on x, y and z, of which the 25th is the given function."""
    choose = random.Random(seed).choice
    forms = ["{a} + {b}", "{a} - {b}", "{a} * 0.5", "sin({a})", "-{a}", "{a} * s", "{b} - {a}"]
    names, lines = ["y", "z", "x"], []
    for n in range(50):
        form = faulty + "({a})" if n == 24 else choose(forms)
        lines.append(f"t{n} = " + form.format(a=names[-1], b=choose(names[:3] + names[-6:-1])))
        names.append(f"t{n}")
    code = "\n".join(lines).replace("t49", "out")
    assert operations_in(code) == 50
    return {
        **fused(code, names="xyz"),
        "scalars": [{"name": "s", "dtype": "float32", "value": 0.7}],
    }


@pytest.mark.parametrize(
    ("line", "chained", "error"),
    [
        ("      out[i] = missing * 2;", False, 'identifier "missing" is undefined'),
        ("      out[k] = v69 * v30 + v7.x + i;", True, "expression must have class type"),
    ],
)
def test_200_lines_with_a_bad_one_shrink_to_5_with_the_same_error(user, line, chained, error):
    (user.folder / "big.cu").write_text(long_source(line, chained))
    process = user.start_kcdctl("minify", "big.cu", "--target", "sm_90a", "-o", "small.cu")
    out, progress = process.communicate(timeout=300)
    assert out.startswith("small.cu: from 200 lines to "), progress
    assert progress.startswith("0 tried: 200 lines\n")
    small = (user.folder / "small.cu").read_text().splitlines()
    assert len(small) <= 5
    assert chained or line in small
    message = user.refusal("compile", "small.cu", "--target", "sm_90a")
    assert error in message
    assert "1 error detected" in message


@pytest.mark.parametrize(
    ("faulty", "failure"),
    [("erf", "`out` differs from the float64"), ("sinh", "died of SIGILL"), ("cosh", "Coshh")],
)
def test_50_operations_with_a_miscompiled_one_shrink_to_that(user, faulty, failure):
    user.break_the_compiler()
    user.write("big.json", long_expression(faulty, seed=len(failure)))
    assert "from 50 operations" in user.kcdctl("minify", "big.json", "-o", "small.repro")
    small = user.folder / "small.repro"
    assert operations_in(code_in(small)) == 1
    assert f"{faulty}(" in code_in(small)
    assert small.read_text().count("tensors {") == 1
    assert "shape: [1]" in small.read_text()
    message = user.refusal("replay", small)
    assert "it fails as it was recorded" in message
    assert failure in message


def test_a_program_with_a_miscompiled_operation_is_noticed_and_shrinks_to_that(user):
    user.break_the_compiler()
    code = (
        "a = cat([x * 2, flip(y, 0)], 1); b = erf(softmax(a, 1) * 30)\n"
        "c = reshape(b, [2, -1]); out = grad(sum(c * c), y) + sum(c)"
    )
    request = fused("", names="xy") | {"program": {"code": code, "outputs": ["out"]}}
    del request["pointwise"]
    user.write("big.json", request)
    user.kcdctl("minify", "big.json", "-o", "small.repro")
    small = code_in(user.folder / "small.repro")
    assert "erf(" in small and operations_in(small) <= 2
    assert "`out` differs from the float64" in user.refusal("replay", "small.repro")


def test_a_fault_that_needs_certain_values_keeps_them_as_an_input(user):
    user.break_the_compiler()
    user.write(
        "big.json", fused("t = exp(x * 2 + 1) * 3 + 0.3; out = floor(t) - x", shape=(40, 50))
    )
    user.kcdctl("minify", "big.json", "-o", "small.repro")
    assert code_in(user.folder / "small.repro") == "out = floor(baked)"
    assert "1 of the 1 elements checked" in user.refusal("replay", "small.repro")


def test_options_and_headers_go_unless_the_failure_needs_them(user):
    request = source(
        '#include "a.h"\n#include "b.h"\n__global__ void k() {}\n',
        headers=[
            {"name": "a.h", "text": "struct A {};\n"},
            {"name": "b.h", "text": "struct B;\n#ifdef BAD\n#error it is bad\n#endif\nstruct C;\n"},
        ],
        options=["--fmad=false", "-DBAD", "-DTILE=64"],
    )
    user.write("big.json", request)
    user.kcdctl("minify", "big.json", "-o", "small.json")
    small = json.loads((user.folder / "small.json").read_text())["source"]
    assert small == {
        "code": '#include "b.h"\n',
        "headers": [{"name": "b.h", "text": "#error it is bad\n"}],
    }
    assert user.kcdctl("minify", "big.json", "-o", "small.cu").startswith("small.cu.repro: ")


def test_a_refused_request_shrinks_to_what_is_refused(user):
    request = fused("a = x + y\nb = exp(a) * z\nc = (b & 3) + a\nout = c * c", names="xyz")
    user.write("big.json", request)
    user.kcdctl("minify", "big.json", "-o", "small.json")
    assert (
        operations_in(json.loads((user.folder / "small.json").read_text())["pointwise"]["code"])
        == 1
    )
    assert "`&` takes bools and integers, not float32" in user.refusal("compile", "small.json")


def test_the_users_test_decides_among_valid_candidates_whatever_the_number_of_jobs(user):
    code = "a = x + y; b = sin(a) * z; c = tanh(b if a > 0 else -a); out = c + b"
    user.write("big.json", {**fused(code, names="xyz"), "target": "sm_90a"})
    results = []
    for jobs, test in (("1", "grep -q tanh"), ("3", 'cat "$1" | grep tanh')):
        user.kcdctl("minify", "big.json", "-o", "it's $(small).json", "-j", jobs, "--test", test)
        results.append(json.loads((user.folder / "it's $(small).json").read_text()))
    assert results[0] == results[1]
    assert operations_in(results[0]["pointwise"]["code"]) == 1
    assert "tanh" in results[0]["pointwise"]["code"]
    user.kcdctl("compile", "it's $(small).json")


def test_what_does_not_fail_is_not_shrunk_and_no_file_is_touched(user):
    user.write("good.json", fused("out = x + 1"))
    (user.folder / "kept").write_text("mine")
    assert "does not fail here" in user.refusal("minify", "good.json", "-o", "kept")
    message = user.refusal("minify", "good.json", "-o", "kept", "--test", "./chek.sh")
    assert re.search(r"it exits with 127\n.*chek.sh", message)
    (user.folder / "k.cu.repro").write_text(EMPTY_REPRO)
    assert "would replace the repro" in user.refusal("minify", "k.cu.repro", "-o", "k.cu")
    assert "would replace the repro" in user.refusal("minify", "good.json", "-o", "good.json")
    assert (user.folder / "kept").read_text() == "mine"


def test_ctrl_c_leaves_the_best_so_far(user):
    (user.folder / "big.cu").write_text(long_source("oops;"))
    test = "test $(wc -l <$1) -gt 150 || { sleep 600 & echo $! >pid; touch waiting; wait; }"
    process = user.start_kcdctl(
        "minify", "big.cu", "--target", "sm_90a", "-o", "small.cu", "--test", test, "-j", "1"
    )
    wait_for((user.folder / "waiting").exists)
    process.send_signal(signal.SIGINT)
    assert "interrupted" in finish(process, 1)
    assert "oops;" in (user.folder / "small.cu").read_text()
    wait_for(lambda: not is_running(int((user.folder / "pid").read_text())))


def test_level_2_adds_a_smaller_repro_to_the_error(user):
    user.env["KCD_REPRO_LEVEL"] = 2
    (user.folder / "big.cu").write_text(long_source("oops;"))
    whole, small = files_in(user.refusal("compile", "big.cu", "--target", "sm_90a"))
    assert code_in(whole) == long_source("oops;")
    assert len(code_in(small).splitlines()) <= 5
    assert "it fails as it was recorded" in user.refusal("replay", small)


def test_included_files_go_unless_the_failure_needs_them(user):
    (user.folder / "big.cu").write_text('#include "a.h"\n#include "b.h"\n')
    (user.folder / "a.h").write_text("struct A {};\n")
    (user.folder / "b.h").write_text("struct B;\n#error it is bad\n")
    user.kcdctl("minify", "big.cu", "--target=sm_80", "-o", "small.json")
    small = json.loads((user.folder / "small.json").read_text())["source"]
    assert small["tree"] == {"files": [{"path": "b.h", "text": "#error it is bad\n"}]}
