"""Options, markers and exit statuses. None of this starts a world."""

import subprocess
import sys

import pytest

from pytest_zero3.world.devices import find_gpus


@pytest.mark.parametrize(
    ("marker", "arguments", "expected"),
    [
        ("", "", "zero2-ws2 zero3-ws2"),
        ("", "--zero-stage=3 --zero-world-size=1,3", "zero3-ws1 zero3-ws3"),
        ("", "--zero-stage=3 --zero-stage=0,3", "zero0-ws2 zero3-ws2"),
        ("", "-o zero_stage=1", "zero1-ws2"),
        ("", "-o zero_stage=1 --zero-stage=3", "zero3-ws2"),
        ("stage=3", "", "zero3-ws2"),
        ("stage=[1, 3], timeout=[5]", "", "zero3-ws2"),
        ("stage=1, world_size=[3, 4]", "", "zero1-ws3 zero1-ws4"),
        ("stage=[1, 3], world_size=[2, 4]", "--zero-stage=1,2 --zero-world-size=4", "zero1-ws4"),
        ("stage=2", "--zero-stage=3", ""),
    ],
)
def test_the_options_choose_among_what_the_marker_allows(pytester, marker, arguments, expected):
    pytester.makepyfile(
        f"import pytest\n@pytest.mark.zero({marker})\ndef test_it(zero_world): pass"
    )
    result = pytester.runpytest("--collect-only", "-q", *arguments.split())
    found = [line.partition("[")[2][:-1] for line in result.outlines if "::test_it" in line]
    assert found == expected.split()


def test_a_marker_on_one_parameter_narrows_the_functions_own(pytester):
    pytester.makepyfile(
        """
        import pytest
        @pytest.mark.zero(stage=[2, 3])
        @pytest.mark.parametrize("n", [pytest.param(1, marks=pytest.mark.zero(stage=3))])
        def test_it(zero_world, n): pass
        """
    )
    found = [line for line in pytester.runpytest("--collect-only", "-q").outlines if "::" in line]
    assert [line.partition("[")[2] for line in found] == ["1-zero3-ws2]"]


@pytest.mark.parametrize("value", ['"1, 3"', '["1", "3"]'])
def test_pyproject_gives_stages_as_a_string_or_a_list(pytester, value):
    pytester.makepyprojecttoml(f"[tool.pytest.ini_options]\nzero_stage = {value}")
    pytester.makepyfile("def test_it(zero_world): pass")
    pytester.runpytest("--collect-only", "-q").stdout.fnmatch_lines(["*zero1-ws2]", "*zero3-ws2]"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--zero-stage=7", "--zero-stage: '7' is not a ZeRO stage; use a whole number from 0 to 3"),
        ("--zero-stage=", "--zero-stage: '' is not a ZeRO stage*"),
        ("--zero-world-size=0", "--zero-world-size: '0' is not a world size; use*"),
        ("--zero-timeout=nan", "--zero-timeout: 'nan' is not a timeout; use*"),
        ("--zero-launch=hot", "--zero-launch: 'hot' is unknown; use one of auto, warm, cold"),
        ("--zero-report=.", "--zero-report: * is a folder; name a file"),
        ("--zero-nnodes=2", "--zero-nnodes also needs --zero-rdzv-endpoint*"),
        ("--zero-nnodes=2 --zero-world-size=3", "a world of 3 cannot be shared evenly*"),
        ("-o zero_device=tpu", "zero_device in *: 'tpu' is unknown; use*"),
    ],
)
def test_a_bad_option_gets_one_line(pytester, arguments, message):
    result = pytester.runpytest(*arguments.split())
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    assert len(list(filter(None, result.errlines))) == 1
    result.stderr.fnmatch_lines([f"ERROR: {message}"])


def test_cuda_without_enough_gpus_is_refused(pytester):
    result = pytester.runpytest("--zero-device=cuda", f"--zero-world-size={len(find_gpus()) + 1}")
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stderr.fnmatch_lines(
        ["ERROR: --zero-device=cuda needs a GPU for each*--zero-device=cpu"]
    )


@pytest.mark.parametrize(
    ("marker", "message"),
    [
        ("zero(stages=3)", "there is no argument 'stages'; did you mean stage?"),
        ("zero(size=3)", "there is no argument 'size'; did you mean world_size?"),
        ("zero(3)", "name the argument, as in zero(stage=3)"),
        ("zero(stage=4)", "'4' is not a ZeRO stage*"),
        ("zero(stage=[])", "'' is not a ZeRO stage*"),
        ("zero_requires('peft >')", "*give strings such as 'peft>=0.15'"),
    ],
)
def test_a_bad_marker_names_the_test_and_the_fix(pytester, marker, message):
    pytester.makepyfile(f"import pytest\n@pytest.mark.{marker}\ndef test_it(zero_world): pass")
    result = pytester.runpytest()
    assert result.ret == pytest.ExitCode.INTERRUPTED
    result.stdout.fnmatch_lines([f"*::test_it: @pytest.mark.zero*: {message}"])


NEEDS_A_LIBRARY = """
import pytest

@pytest.mark.zero_requires("nonesuch>=2")
def test_it(zero_world): pass

def test_plain(): pass
"""


@pytest.mark.parametrize(("arguments", "status"), [([], 0), (["--zero-stage=2,3"], 5)])
def test_a_run_of_skips_fails_only_when_a_stage_was_typed(pytester, arguments, status):
    pytester.makepyfile(NEEDS_A_LIBRARY)
    result = pytester.runpytest(*arguments)
    result.assert_outcomes(passed=1, skipped=2)
    assert result.ret == status
    result.stdout.fnmatch_lines(
        ["zero3: 0 worlds ran", "zero3: 2 skipped: needs nonesuch*pip install 'nonesuch>=2'"]
    )


def test_a_run_of_skips_without_any_world_test_does_not_pass(pytester):
    pytester.makepyfile("import pytest\ndef test_it(): pytest.skip('no GPU')")
    result = pytester.runpytest("--zero-stage=3")
    assert result.ret == pytest.ExitCode.NO_TESTS_COLLECTED
    result.stdout.fnmatch_lines(["zero3: 0 worlds ran", "*every test was skipped*"])


def test_a_stage_that_no_marker_allows_does_not_pass(pytester):
    pytester.makepyfile(
        "import pytest\n@pytest.mark.zero(stage=2)\ndef test_it(zero_world): pass\n"
        "def test_plain(): pass"
    )
    result = pytester.runpytest("--zero-stage=3")
    assert result.ret == pytest.ExitCode.NO_TESTS_COLLECTED
    result.stdout.fnmatch_lines(["*markers allow no selected test at that stage*"])


@pytest.mark.parametrize(
    ("body", "arguments", "status"),
    [
        ("pass", [], 0),
        ("assert False", [], 1),
        ("pytest.skip()", [], 125),
        ("import nonesuch", [], 125),
        ("(", [], 125),
        ("pass", ["-k", "nothing"], 125),
        ("pass", ["--zero-stage=7"], 125),
    ],
)
def test_exit_statuses_for_git_bisect(pytester, body, arguments, status):
    pytester.makepyfile(f"import pytest\ndef test_it(): {body}")
    assert pytester.runpytest("--zero-bisect-exit", *arguments).ret == status


def test_an_unused_plugin_loads_and_says_nothing(tmp_path):
    (tmp_path / "test_it.py").write_text(
        "import sys\n"
        "def test_it():\n"
        "    ours = ['plugin', 'plugin.options', 'settings']\n"
        "    loaded = {n for n in sys.modules if n.startswith(('pytest_zero3.', 'torch'))}\n"
        "    assert loaded == {'pytest_zero3.' + name for name in ours}\n"
    )
    command = [sys.executable, "-m", "pytest"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
    assert "zero3:" not in result.stdout
