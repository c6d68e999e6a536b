"""Each source of a date, and which one wins."""

import subprocess
import sys
from pathlib import Path

import pytest

from kvcompat import CompatError, CompatWarning
from kvcompat.dating.dates import Date
from tests.support.projects import date, register_with, span, write

OLD = "def f(cache):\n    return cache.get_usable_length(1)\n"
NEW = "from transformers.cache_utils import DynamicLayer\n"


def only(release):
    return release, release


def install(name, requirement, code=""):
    write(f"site-packages/{name}/__init__.py", "")
    write(f"site-packages/{name}-1.0.dist-info/RECORD", f"{name}/core.py,,\n")
    lines = ["Metadata-Version: 2.1", f"Name: {name}", "Version: 1.0", f"Requires-Dist: {requirement}"]
    write(f"site-packages/{name}-1.0.dist-info/METADATA", "\n".join(lines))
    return write(f"site-packages/{name}/core.py", code)


def test_no_date_and_no_evidence_is_current():
    assert str(date(write("plain.py", "x = 1"))) == "current (no date and no evidence)"


def test_each_package_has_its_own_entry_and_the_longest_name_wins():
    said = {"a": "4.37.2", "a.late": "4.47", "b": "4.33"}
    files = [write(name, "") for name in ("a/early.py", "a/late.py", "b/core.py", "ab/core.py")]
    assert [span(date(file, said)) for file in files] == [only((4, 37)), only((4, 47)), only((4, 33)), "current"]


def test_order_of_statements():
    file = write("paper.py", "")
    assert date(file, "4.40", {"paper": "4.33"}, patched=(4, 44)).release == (4, 33)
    assert date(file, "4.40", patched=(4, 44)).release == (4, 44)
    write("requirements.txt", "transformers==4.36.0")
    assert date(file, "4.40").release == (4, 40)
    assert "requirements.txt" in date(file).source


def test_evidence_never_overrules_an_entry():
    assert date(write("paper.py", NEW), {"paper": "4.33"}).release == (4, 33)


def test_a_plain_release_skips_a_module_that_cannot_have_run_on_it():
    found = date(write("later.py", NEW), "4.33")
    assert span(found) == "current"
    assert "DynamicLayer" in found.notes[0]


def test_a_plain_release_skips_a_distribution_that_excludes_it():
    assert span(date(install("fresh", "transformers>=5.0"), "4.33")) == "current"
    assert span(date(install("open", "transformers"), "4.33")) == only((4, 33))


@pytest.mark.parametrize(
    ("requirement", "wanted"),
    [
        ("transformers==4.37.2", only((4, 37))),
        ("transformers>=4.40,<4.45", ((4, 40), (4, 44))),
        ("transformers>=4.40", "current"),
        ("transformers==4.37.2; extra == 'test'", "current"),
    ],
)
def test_metadata(requirement, wanted):
    assert span(date(install("library", requirement))) == wanted


def test_a_distribution_that_tests_for_a_release_is_that_late():
    code = "import transformers\nKEY = 'cache' if transformers.__version__ >= '5.24.0' else 'past_key_values'"
    assert date(install("library", "transformers", code)).first == (5, 24)


def test_a_projects_pin_does_not_date_what_is_installed_in_it():
    write("requirements.txt", "transformers==4.36.0")
    assert span(date(install("library", "transformers"))) == "current"


def test_evidence_narrows_a_range():
    write("requirements.txt", "transformers>=4.33,<5")
    assert span(date(write("paper.py", OLD))) == ((4, 36), (4, 53))


def test_a_pin_that_the_imports_rule_out_is_reported():
    write("requirements.txt", "transformers==4.33.0")
    with pytest.warns(CompatWarning, match=r"transformers==4\.33\.0 .* ruled out .*DynamicLayer"):
        assert span(date(write("paper.py", NEW))) == "current"


@pytest.mark.parametrize(
    ("code", "wanted"), [("", only((4, 41))), (NEW, only((4, 54))), ("x.rope_parameters", "current")]
)
def test_a_checkpoint_is_a_hint(code, wanted):
    file, register = write("modules/modeling.py", code), register_with()
    register.note_checkpoint(file.absolute().parent, (4, 41), None)
    assert span(date(file, name="transformers_modules.hub.modeling", register=register)) == wanted


def test_one_file_dates_its_package():
    write("paper/__init__.py", "")
    write("paper/attention.py", OLD)
    found = date(write("paper/loop.py", ""))
    assert span(found) == ((4, 36), (4, 53))
    assert "attention.py uses .get_usable_length" in found.source


def test_old_code_that_serves_several_releases_has_the_meanings_of_the_last():
    code = "def f(c):\n    c.to_legacy_cache()\n    if hasattr(c, 'layers'):\n        return DynamicCache(config=c)"
    assert span(date(write("paper.py", code))) == ((4, 56), (4, 57))


def test_a_range_that_spans_a_change_asks_for_the_release():
    found = date(write("paper.py", OLD))
    assert found.means_old((5, 0), "this")
    assert not found.means_old((4, 36), "this")
    with pytest.raises(CompatError, match=r'written_for=\{"paper": "4\.46"\}'):
        found.means_old((4, 47), "this")


@pytest.mark.parametrize(
    ("written_for", "message"),
    [
        ({"llava": "4.99"}, r"written_for\['llava'\] names '4.99'"),
        ({"llava": 4.37}, "takes a string"),
        ({"llava": None}, "takes a string"),
        ({"llava-next": "4.37"}, "import names"),
        ({1: "4.37"}, "import names"),
        (["4.37"], "takes a string"),
        ({"llava": "latest"}, "latest"),
    ],
)
def test_bad_statements(written_for, message):
    with pytest.raises(CompatError, match=message):
        register_with(written_for)


def test_dating_imports_neither_torch_nor_transformers():
    code = "import sys, kvcompat.dating.callers; print({'torch', 'transformers'} & sys.modules.keys())"
    assert (
        subprocess.check_output([sys.executable, "-c", code], text=True, cwd=Path(__file__).parents[2]).strip()
        == "set()"
    )


def test_a_range_is_in_doubt_only_where_its_releases_disagree():
    date = Date((4, 40), (4, 57), is_old=True, module="chat")
    assert date.default("tokenizer.chat_gives_dict", "a result") is False
    assert date.agreed(["generate.default_length_is_new"], lambda release: 8, "a length") == 8
    with pytest.raises(CompatError, match=r'4\.47 changed a length.*"chat": "4\.46"'):
        date.default("generate.default_length_is_new", "a length")
