"""The configuration file: its forms, its errors, and reloading it."""

import os
import re
import signal
import socket

import pytest
from scripted import read_status
from tools import GRADBUS, GRADBUSD, ROOT, admitted, read_until, run

RELEASED = [ROOT / "tests/formats" / name for name in ("gradbus-1.conf", "gradbus-1-etcd.conf")]
PLAIN = """[daemon]
memory-limit = 4G
loop = epoll
[cluster]
node = Head#1
heartbeat-limit = 500ms
[users]
gpu-memory = 1.5G
[user root]
groups = 7
"""
FORMS = {
    "a byte-order mark": b"\xef\xbb\xbf" + PLAIN.encode(),
    "UTF-16": PLAIN.replace("\n", "\r\n").encode("utf-16"),
    "CRLF": PLAIN.replace("\n", "\r\n"),
    "CR": PLAIN.replace("\n", "\r"),
    "no last newline": PLAIN.strip(),
    "upper case": PLAIN.upper().replace("HEAD", "Head"),
    "underscores": PLAIN.replace("-", "_"),
    "double quotes": re.sub(r"= (.*)", r'= "\1"', PLAIN).replace("user root", 'user "root"'),
    "single quotes": re.sub(r"= (.*)", r"= '\1' # it's so", PLAIN),
    "curly quotes": re.sub(r"= (.*)", "=\u00a0\u201c\\1\u201d", PLAIN),
    "no spaces": PLAIN.replace(" = ", "="),
    "colons": PLAIN.replace(" = ", ": "),
    "indents": "".join(
        f" \t{line}\t \n\n" for line in PLAIN.replace("[", "[ ").replace("]", " ]").splitlines()
    ),
    "comments": "# a = b\n; [c]\n"
    + PLAIN.replace("\n", " # one ; two\n", 5).replace("7", "7; seven"),
    "a long comment": "# " + "long " * 500 + "\n" + PLAIN.replace("4G", "4G ; " + "long " * 500),
    "a value far to the right": PLAIN.replace(" = ", " =" + " " * 500),
    "other units": PLAIN.replace("4G", "4 GiB").replace("500ms", "0.5 s").replace("1.5G", "1536mb"),
    "a user's number": PLAIN.replace("root", "0"),
    "a colon before the user": PLAIN.replace("user root", "user:root"),
    "a section twice": PLAIN.replace("loop", "[users]\n[daemon]\nloop"),
}


def check(folder, content, *flags, status=0):
    (folder / "conf").write_bytes(content if isinstance(content, bytes) else content.encode())
    return run(GRADBUSD, "--config", folder / "conf", "--check-config", *flags, status=status)


def test_the_check_prints_what_the_file_sets_and_flags_override_it(folder):
    output = check(folder, PLAIN)
    for line in (
        "memory-limit = 4 GiB",
        "loop = epoll",
        'node = "Head#1"',
        "heartbeat-limit = 0.5s",
    ):
        assert f"\n{line}\n" in output
    assert re.search(
        r"\[user 0\]\nhost-memory = unlimited\ngpu-memory = 1.5 GiB\n.*\ngroups = 7\n", output
    )
    assert check(folder, output) == output
    assert "memory-limit = 1 GiB" in check(folder, PLAIN, "--memory-limit=1g")


@pytest.mark.parametrize("node", ["'a\"#1'", "'\"a'", '"\'a"', "a'\"#1"])
def test_the_check_prints_quotes_so_that_they_read_the_same(folder, node):
    assert f"\nnode = {node}\n" in check(folder, f"[cluster]\nnode = {node}")


def test_the_check_prints_a_long_path_in_full(folder):
    key = folder.joinpath(*["long" * 50] * 3, "key")
    key.parent.mkdir(parents=True)
    run(GRADBUS, "keygen", key)
    assert f"\nkey-file = {key}\n" in check(
        folder, f"[cluster]\nlisten = 127.0.0.1:1\nkey-file = {key}"
    )


@pytest.mark.parametrize("form", FORMS)
def test_a_files_form_changes_nothing(folder, form):
    assert check(folder, FORMS[form]) == check(folder, PLAIN)


def test_a_share_is_of_the_memory_that_the_default_is_three_quarters_of(folder):
    default = check(folder, "")
    assert check(folder, "[daemon]\nmemory-limit = 75 %") == default
    assert check(folder, "[daemon]\nmemory-limit = 37.5%") != default


@pytest.mark.parametrize(
    ("text", "line", "words"),
    [
        (
            "[daemon]\n\nmemry-limit = 4G",
            3,
            'unknown key "memry-limit"; the nearest is memory-limit',
        ),
        ("[daemon]\r\nheartbeat = 4s", 2, "the nearest is heartbeat-limit, under [cluster]"),
        ("# first\n[deamon]", 2, "unknown section [deamon]; the nearest is [daemon]"),
        ("[user]\nhost-memory = 1G", 1, "the nearest is [users]"),
        ("engines = 2", 1, "engines belongs under [daemon]"),
        ("[users]\nengines = 2", 2, "engines belongs under [daemon]"),
        (
            "[daemon]\nloop = epol",
            2,
            'loop is "epol"; it must be one of auto, io_uring, epoll; the nearest is epoll',
        ),
        ("[daemon]\nmemory-limit = 1,5G", 2, 'memory-limit is "1,5G"; it must be a size'),
        ("[daemon]\nmemory-limit = 101%", 2, "up to 100%"),
        ("[users]\ngpu-memory = 40", 2, "give its unit, as in 40G"),
        ("[daemon]\nmemory-limit = 75", 2, "give its unit, as in 75G"),
        ("[cluster]\nheartbeat-limit = 5000", 2, "give its unit, as in 5000ms or 5000s"),
        ("[cluster]\nheartbeat-limit = 100", 2, "implausible as seconds"),
        ("[cluster]\nkey-file = ~/key", 2, 'key-file is "~/key", and ~ is not expanded'),
        ("[cluster]\nkey-file = '$HOME/key'", 2, "$HOME is not expanded"),
        ("[daemon]\nsocket = /run/user/${UID}/s", 2, "${UID} is not expanded"),
        ("[user root, nobody]", 1, "must name one user"),
        ("[daemon]\nmemory-limit =", 2, 'memory-limit is ""'),
        (
            "[users]\ngpu-memory = 50%",
            2,
            "it must be a size such as 4096, 64K or 1.5G, or unlimited",
        ),
        ("[users]\ngroups = -1", 2, "a whole number from 0"),
        ("[daemon]\nengines = 2\nEngines = 3", 3, "engines has been set on line 2 already"),
        (
            "[user 0]\ngroups = 1\n[user root]\ngroups = 2",
            4,
            "groups has been set under [user root] already",
        ),
        ("[daemon]\nengines 2", 2, "no KEY = VALUE"),
        ("[daemon]\nengines ; = 2\nloop = bad", 2, "no KEY = VALUE"),
        ("[daemon\nengines = 2", 1, "a section starts with"),
        ("[daemon] engines = 2", 1, "a section starts with"),
        ("[daemon]\r\r\n\n  2", 4, "no KEY = VALUE"),
        ('[cluster]\nnode = "a', 2, "is not closed"),
        ('[cluster]\nnode = "a" b', 2, "only a comment may follow"),
        ("[daemon]\nmetrics = 9477", 2, "HOST:PORT"),
        ("[daemon]\n\x1b[2J = 1", 2, r'unknown key "\x1b[2J"'),
    ],
)
def test_an_error_gives_the_file_the_line_and_the_remedy(folder, text, line, words):
    output = check(folder, text, status=1)
    assert f"{folder}/conf:{line}: " in output
    assert words in output


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ([GRADBUSD, "--check-config", "--heartbeat-limit=5000"], "give its unit"),
        ([GRADBUSD, "--check-config", "--memory-limit=75"], "give its unit"),
        ([GRADBUSD, "--check-config", "--socket=~/socket"], "~ is not expanded"),
        ([GRADBUSD, "--check-config", "--config=~alice/conf"], "~alice is not expanded"),
        ([GRADBUS, "run", "-n", 1, "--grace=5000", "true"], "give its unit"),
        ([GRADBUS, "top", "-b", "-n", 1, "-d", 500], "give its unit"),
    ],
)
def test_flags_are_held_to_the_same_rules(command, words):
    assert words in run(*command, status=2)


def test_what_is_not_ambiguous_is_taken_as_it_stands(folder):
    text = "[daemon]\nsocket = ./~a/b$c\nmemory-limit = 1048576\n[cluster]\nheartbeat-limit = {}"
    assert "heartbeat-limit = 99s" in check(folder, text.format(99))
    assert "heartbeat-limit = 5000s" in check(folder, text.format("5000s"))


KEY_FORMS = {
    "a byte-order mark": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: f"{text}\r\n".encode("utf-16"),
    "big-endian UTF-16": lambda text: f"\ufeff{text}".encode("utf-16-be"),
    "blank lines": lambda text: f"\r\n\n \t{text} \r\n\r\n".encode(),
    "quotes": lambda text: f'"{text}"\n'.encode(),
    "curly quotes": lambda text: f"\u2018{text}\u2019\u00a0".encode(),
    "upper case": lambda text: text.upper().encode(),
    "comments": lambda text: f"# ours\n{text} # since May\n# the end".encode(),
    "a null at the end": lambda text: f"{text}\0".encode(),
}


def test_a_keys_form_changes_nothing(start_node, key):
    head = admitted(start_node("head", "--listen=127.0.0.1:0"))
    text = key.read_text().strip()
    for number, form in enumerate(KEY_FORMS.values()):
        key.write_bytes(form(text))
        admitted(start_node(f"node{number}", head.join))


@pytest.mark.parametrize(
    ("form", "words"),
    [
        (lambda _: b"\n", "it is empty"),
        (lambda text: f"GRADBUS_KEY={text}".encode(), "other text stands before"),
        (lambda text: text[14:].encode(), 'it does not start with "gradbus-key-1:"'),
        (lambda text: f"{text[:40]}\n{text[40:]}".encode(), "and 26 do"),
        (lambda text: f"{text}\n{text}".encode(), "other text follows it"),
        (lambda text: text.encode("utf-16-le"), "save it as UTF-8"),
    ],
)
def test_a_key_that_does_not_open_gets_its_cause_and_no_call_for_a_new_one(
    folder, key, form, words
):
    text = key.read_text().strip()
    key.write_bytes(form(text))
    output = check(folder, f"[cluster]\nlisten = 127.0.0.1:1\nkey-file = {key}", status=1)
    assert words in output
    assert "keygen" not in output
    assert text[20:36] not in output


def test_a_file_that_cannot_be_used_stops_the_start(folder):
    assert "is not text" in check(folder, b"[daemon]\n\0engines = 1", status=1)
    assert "conf: listen and coordinator need key-file" in check(
        folder, "[cluster]\nlisten = localhost:1", status=1
    )
    for path in (folder / "conf", folder / "none", folder):
        assert str(path) in run(GRADBUSD, "--config", path, "--socket", folder / "socket", status=1)
    assert not (folder / "socket").exists()


def test_an_unknown_user_is_only_a_warning(folder):
    output = check(folder, "[user no-such-user]\ngroups = 1")
    assert 'conf:1: there is no user "no-such-user"' in output
    assert "groups = 1" not in output


def test_paths_start_at_the_files_folder_and_may_be_long(folder, key):
    deep = folder / ("d" * 200) / ("e" * 200)
    deep.mkdir(parents=True)
    key.rename(deep / "key")
    output = check(
        folder,
        "[daemon]\nsocket = s\n[cluster]\nlisten = localhost:1\n"
        f"key-file = {deep.relative_to(folder)}/key",
    )
    assert f"socket = {folder}/s\n" in output
    assert f"key-file = {deep}/key\n" in output


def test_the_default_file_is_only_for_the_default_socket(tmp_path):
    assert "There is no configuration file" in run(GRADBUSD, "--check-config")
    (tmp_path / "gradbus.conf").write_text("[daemon]\nengines = 77")
    assert "engines = 77" in run(GRADBUSD, "--check-config")
    assert "engines = 77" not in run(GRADBUSD, "--check-config", "--socket=@other")


def check_as_if_installed(folder, key, text):
    key.rename(folder / "cluster.key")
    for name in ("etcd-ca.pem", "etcd.pem", "etcd.key"):
        (folder / name).touch()
    output = check(folder, text.replace("/etc/gradbus", str(folder)))
    (folder / "cluster.key").rename(key)
    return output.replace(str(folder), "/etc/gradbus")


@pytest.mark.parametrize("path", RELEASED, ids=lambda path: path.name)
def test_the_first_format_still_means_the_same(folder, key, path):
    text = path.read_text()
    lines = check_as_if_installed(folder, key, text).splitlines()
    assert [line for line in text.splitlines() if line not in lines] == []


def test_every_key_is_in_the_sample_and_the_man_page(folder, key):
    keys = re.findall(r"^([\w-]+) =", "".join(path.read_text() for path in RELEASED), re.M)
    flags = set(re.findall(r"^  --([\w-]+) [A-Z]", run(GRADBUSD, "--help"), re.M)) - {"config"}
    assert flags <= set(keys)
    sample = (ROOT / "systemd/gradbus.conf").read_text()
    manual = (ROOT / "man/gradbus.conf.5").read_text().replace("\\-", "-")
    for name in keys:
        assert re.search(rf"^#?{name} =", sample, re.M)
        assert re.search(rf"^\.BR? (.* )?{name}( |$)", manual, re.M)
    check(folder, sample)
    for left_out in ("coordinator", "etcd|cluster-name"):
        check_as_if_installed(
            folder, key, re.sub(rf"^#(?=\S)(?!{left_out})", "", sample, flags=re.M)
        )


def test_a_reload_applies_a_good_file_and_keeps_the_old_settings_after_a_bad_one(
    start_daemon, scripted_ranks, folder, port
):
    def reload(text, awaited):
        (folder / "conf").write_text(text)
        daemon.send_signal(signal.SIGHUP)
        return read_until(daemon, awaited)

    def limits():
        (found,) = read_status(daemon)["daemons"]
        return found["host_memory"]["limit"], found["users"][0]["host_memory"]["limit"]

    (folder / "conf").write_text("[users]\nhost-memory = 1M")
    daemon = start_daemon("--config", folder / "conf")
    (rank,) = scripted_ranks("train", daemon)
    assert "quota" in rank.ask(f"alloc {2 << 20}")
    good = f"[daemon]\nmemory-limit = 9M\nmetrics = 127.0.0.1:{port}\n"
    good += f"[user {os.geteuid()}]\nhost-memory = 3M\n"
    assert f"metrics at http://127.0.0.1:{port}" in reload(good, "reloaded")
    assert rank.ask(f"alloc {2 << 20}") == "done"

    assert "conf:6: unknown key" in reload(
        good.replace("9M", "8M") + "grups = 1", "kept the old settings"
    )
    with socket.create_server(("127.0.0.1", 0)) as taken:
        moved = good.replace("9M", "8M").replace(f":{port}", f":{taken.getsockname()[1]}")
        log = reload(moved, "kept the old settings")
    assert f"metrics at http://127.0.0.1:{port}" in log
    assert limits() == (9 << 20, 3 << 20)

    reload(
        "[daemon]\nengines = 99\n[users]\nhost-memory = 1M",
        "the change of engines takes effect at the next start",
    )
    assert "quota of host memory is 1 MiB, with 2 MiB in use" in rank.ask("alloc 1")
    assert rank.ask("free") == rank.ask("alloc 1") == "done"
