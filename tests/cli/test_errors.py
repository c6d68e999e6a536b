"""Every message in docs/errors.md can be had, and the bridge mends those that are transformers'."""

import json
import re
import sys

from tests.support.command import FIXTURES, ROOT, call


def messages(section):
    text = (ROOT / "docs/errors.md").read_text().partition(f"\n## {section}\n")[2].partition("\n## ")[0]
    return [message.strip() for _, message in re.findall(r"^\| (`+)(.+?)\1 \|", text, re.MULTILINE)]


def test_documented_messages():
    raised = json.loads(call([sys.executable, FIXTURES / "failing.py"]).stdout.splitlines()[-1])
    for section, errors in (("From transformers", raised["bare"]), ("From kvcompat", raised["refused"])):
        assert len(messages(section)) == len(errors)
        assert [message for message in messages(section) if not any(message in str(error) for error in errors)] == []
    assert not any(raised["bridged"])
