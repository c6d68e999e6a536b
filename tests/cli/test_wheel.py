import shutil
import sys

import pytest

from tests.support.command import FIXTURES, ROOT, call


@pytest.mark.usefixtures("old_packages")
def test_both_commands_work_from_an_installed_wheel(project):
    site = project / "site"
    install = call([sys.executable, "-m", "pip", "install", "--no-deps", "--target", site, ROOT], PYTHONPATH="")
    assert install.returncode == 0, install.stderr
    shutil.copy(FIXTURES / "paper.py", project)
    shutil.copy(ROOT / "examples" / "heavy_hitter.py", project)

    def installed(*arguments):
        return call([site / "bin" / "kvcompat", *arguments], stdin="5 9 14 3 27", PYTHONPATH=str(site))

    assert installed("--version").stdout.startswith("kvcompat 0.")
    run, verify = installed("run", "paper.py"), installed("verify", "--against", "4.33.0", "paper.py")
    assert (run.returncode, verify.returncode) == (0, 0), run.stderr + verify.stderr
    assert run.stdout.startswith("tokens:")
    assert verify.stderr.count(run.stdout) == 2
