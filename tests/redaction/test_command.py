import json
import subprocess
import sys

import pytest
from click.testing import CliRunner

from sluiceway.cli.main import main


def redact(*arguments, text=None):
    return CliRunner().invoke(main, ["redact", *arguments], input=text)


def test_a_file_keeps_everything_but_its_pii(tmp_path):
    file = tmp_path / "chat.txt"
    file.write_bytes("\ufeff我叫张三，a@example.com\r\n张三: b@example.com, a@example.com".encode())
    done = redact(str(file), "--config", "missing.yaml")
    assert done.stdout_bytes.decode() == "我叫[PERSON_1]，[EMAIL_1]\r\n[PERSON_1]: [EMAIL_2], [EMAIL_1]"


def test_json_lines_stay_json_lines():
    done = redact(text='{"phone": 4155550132}\n{"to": "4155550132", "n": 1}\n')
    assert done.stdout == '{"phone": "[PHONE_1]"}\n{"to": "[PHONE_1]", "n": 1}\n'


def test_spans_count_code_points():
    rows = [{"text": "😀\u2028请联系d@example.com", "id": 1}, {"text": ""}]
    done = redact("--spans", text="".join(json.dumps(row, ensure_ascii=False) + "\r\n" for row in rows))
    assert [json.loads(line) for line in done.stdout.splitlines()] == [
        {"spans": [{"start": 5, "end": 18, "type": "EMAIL"}]},
        {"spans": []},
    ]


@pytest.mark.parametrize(
    ("arguments", "text", "message"),
    [
        (["--spans"], '{"text": "a"}\n{"input": "b"}', "standard input:2: expected"),
        (["missing.txt"], None, "Cannot read missing.txt"),
        ([], "张三".encode("gbk"), "not UTF-8"),
    ],
)
def test_bad_input_is_one_line_and_exit_2(arguments, text, message):
    done = redact(*arguments, text=text)
    assert (done.exit_code, done.stdout) == (2, "")
    assert message in done.stderr and done.stderr.count("\n") == 1


def test_presidio_validates_without_its_language_models():
    program = """
import sys
from sluiceway.redaction.logs import mask_log
print(mask_log("4111 1111 1111 1111, not 4111 1111 1111 1112, to DE89370400440532013000 from 10.1.2.3"))
print(sorted({"spacy", "presidio_analyzer", "phonenumbers"} & sys.modules.keys()))
"""
    printed = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert printed.stdout == "[CARD], not 4111 1111 1111 1112, to [IBAN] from [IP]\n[]\n"
