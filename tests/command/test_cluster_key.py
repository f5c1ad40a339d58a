"""Making a cluster's key, and reading its file."""

import re

import pytest
from tools import GRADBUS, admitted, finish, run


def test_keygen_makes_a_private_key_and_never_overwrites(key, folder):
    text = key.read_text()
    assert re.fullmatch(r"gradbus-key-1:[0-9a-f]{64}\n", text)
    assert key.stat().st_mode & 0o777 == 0o600
    assert "exists already" in run(GRADBUS, "keygen", key, status=1)
    assert key.read_text() == text
    run(GRADBUS, "keygen", folder / "other")
    assert (folder / "other").read_text() != text
    run(GRADBUS, "keygen", status=2)


def test_a_key_survives_an_editor(start_node, head, key):
    key.write_bytes(key.read_bytes().strip() + b" \t\r\n\r\n")
    admitted(start_node("a", head.join))


@pytest.mark.parametrize("mode", [0o640, 0o604, 0o620, 0o602])
def test_a_key_that_others_can_use_is_refused(start_node, key, mode):
    key.chmod(mode)
    assert f"chmod 600 {key}" in finish(start_node("a", "--listen=127.0.0.1:0"), status=1)


@pytest.mark.parametrize(
    ("content", "text"),
    [
        ("", "no gradbus key"),
        ("gradbus-key-2:" + "a" * 64, "upgrade"),
        ("gradbus-key-1:" + "a" * 62, "damaged"),
        ("gradbus-key-1:" + "a" * 66, "damaged"),
        ("gradbus-key-1:" + "a" * 64 + " x", "damaged"),
    ],
)
def test_a_damaged_key_is_refused_without_being_quoted(start_node, key, content, text):
    key.write_text(content)
    output = finish(start_node("a", "--listen=127.0.0.1:0"), status=1)
    assert text in output
    assert "a" * 16 not in output
