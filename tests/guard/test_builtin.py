"""In these examples, «» mark what must be flagged. Every value is made up."""

import random
import re
import subprocess
import sys
import time

import pytest

from lastword.guard.catalog import Catalog
from tests.support.turns import cut

CATALOG = Catalog({"cards": {"kind": "pii", "entities": ["card"]}})

AWS, GITHUB = "AKIA" + "Q7" * 8, "ghp_" + "a1" * 18
AWS_SECRET = "fake/Key+" + "aB3" * 10 + "x"
JWT = "eyJ" + "a" * 17 + ".eyJ" + "b" * 20 + "." + "c" * 20
BEGIN, END = (f"-----{edge} RSA PRIVATE" + " KEY-----" for edge in ("BEGIN", "END"))
LINE = "Fake" * 16

FOUND = {
    ("pii", "email"): [
        "To «josé.x+y@mail.example.org». or a@b",
        "«sean.o'brien@example.org», «nguyễn@example.org» and «иван@example.рф»",
        "'«ada@example.org»' b'«ada@example.org»' <«ADA@EXAMPLE.ORG»>",
        "请联系«ada@example.org»谢谢",
        "«ada@example.org».Then «ada@example.org»--or «ada@mail.example»...",
        "https://example.org?to=«ada@example.org»&x=1 mailto:«ada@example.org»",
        "«ada@example.org»:hunter2 «4155552671@example.org»(work)",
    ],
    ("pii", "phone"): [
        "«+44 20 7946 0958», «(415) 555-0132» or «415.555.0132»",
        "«(415)-555-2671»; «415-555-2671x12»; «415-555-2671 ext. 12»; «1-800-555-0199»",
        "«06 12 34 56 78», «01.99.00.12.34», «020 7946 0958», «07700 900 123», «(02) 5550 1234»",
        "«+44 (0)20 7946 0958», «+447700900123», «(+44) 20 7946 0958», «0044 20 7946 0958»",
        "Room 12 «415-555-2671» «415-555-2672» 24 hours («415 555 2671»)",
        "«+1 415 555 2671» 24 hours",
        '{"phone": "«4155552671»", "id": 4155552671, "homePhone": «5550132»}',
        "phone_number=«4155552671»&order=4155552671",
        "Phone:\n«555 0132»\nDesk: «55 50 13 27»",
        "You can reach Ada Lovelace on «5550 1327». Call «4155552671».",
        "Call me on «55501327». Tel. «55 50 13»",
        "«555 0132» (mobile)\n«555 0133» fax",
        "我的电话是«13800000000»。",
    ],
    ("pii", "card"): [
        "2024 «4111 1111 1111 1111» 12/29, 4111111111111112",
        "«3782 822463 10005» and «5555-5555-5555-4444».",
        "«4111.1111.1111.1111», «4111  1111  1111  1111», «4242 4242 4242 4242»",
        "«4111 1111 1111 1111» «5555 5555 5555 4444»",
        '{"n": «4111111111111111», "m": [«378282246310005»]}',
        "4222222222222 is nothing, but my card is «4222222222222»",
    ],
    ("pii", "iban"): [
        "«GB82 WEST 1234 5698 7654 32» OK DE89370400440532013001",
        "«gb82 west 1234 5698 7654 32» is it, or «de89370400440532013000».",
        "«BE68 5390 0754 7034» then «DE89 37040044 0532013000» please",
    ],
    ("pii", "ip_address"): [
        "«192.0.2.1». «2001:db8::1» v1.2.3.4.5 999.1.1.1",
        "http://[«2001:db8::1»]:80 «::ffff:192.0.2.1» «fe80::1»%eth0 «10.0.0.1»:22",
        "«2001:db8:0:1:2:3:4:5»: down. ip:«2001:db8:1::»",
        "1.2.3.4 is a version, but the server is at «1.2.3.4»",
        "Step 2: «10.0.0.5», then release «192.0.2.7»",
        "IPv4: «192.0.2.1»-«192.0.2.9»",
    ],
    ("secrets", "aws_access_key"): [f"a=«{AWS}»,"],
    ("secrets", "github_token"): [f"«{GITHUB}»\n"],
    ("secrets", "api_key"): ["Bearer «sk-" + "proj-" + "aB3" * 12 + "»."],
    ("secrets", "jwt"): [f"It is «{JWT}». Next"],
    ("secrets", "aws_secret_key"): [
        f"aws_secret_access_key = «{AWS_SECRET}»\n{AWS_SECRET}",
        f'{{"SecretAccessKey": "«{AWS_SECRET}»"}} AWS_SECRET_KEY=«{AWS_SECRET}»',
        f"The **secret access key** is `«{AWS_SECRET}»`.",
    ],
    ("secrets", "url_password"): [
        "postgres://ada:«hunter2»@db.example.org:5432/app?owner=ada@example.org",
        "redis://:«p@s:s/w#d»@cache/0 and 'mysql://ada@example.org:«12345»@localhost'",
        "postgres://admin:«password»@db and postgres://user:«pass@word»@db",
        "https://ada:«hunter2»@example.org/repo.git@main",
    ],
    ("secrets", "private_key"): [
        f"«{BEGIN}\nMIIB\nAAAA\n{END}»\n",
        f"«{BEGIN}\n{LINE}\n{LINE}\nAA==\n{END}» and «{BEGIN} {LINE} AA== {END}»",
        f"«{BEGIN}\nProc-Type: 4,ENCRYPTED\nDEK-Info: AES-128-CBC,00\n\n{LINE}\n{END}»",
        f'"«{BEGIN}\n"\n    "{LINE}\n"\n    "{END}»"',
        f"1\t«{BEGIN}\n2\t{LINE}\n3\t{LINE}\n4\t{END}»",
        f"«{BEGIN}\n{LINE}\nAA==»\n\nThat is all that I have of it.",
    ],
}
QUIET = [
    "+@pytest.fixture",
    "logo@2x.png clip@2x.mov pkg@1.2.3-beta.rc",
    "git@github.com:org/repo deploy@example.org:/srv ssh://ada@example.org",
    "W@x.transpose() W@x.data out@weights.to(device) h@self.fc.int",
    "x[100::200] x[2000::3000] x[::2] db::add dead::beef std::map ::1",
    "00:1a:2b:3c:4d:5e:6f:70 at 12:30:45",
    "Version=4.0.0.0",
    "section 3.2.1.4",
    "pkg==12.4.5.80 Chrome/120.0.0.0 1.3.6.1.4.1 version 10.2.0.54",
    "host 0.0.0.0, 127.0.0.1, 255.255.255.0",
    "+37.774929, -122.419416 and +48.8566140 +2.3522219",
    "+2024-01-05",
    "Guile 3.0.5.130; Phys. Rev. E 77, 036111 (2008); math-ph/0402063",
    "On 2027-01-02 10:30, 01.02.2027 10:30 or 01-02-27 10:30; call on 2027-01-02",
    "200 300 1500",
    "256 512 1024, 01 02 03 04 05, 00 06 12 34 56 78 90",
    "05 19 26 28 35, 39323 55972 5032 9, seed 4548462683724178387",
    'call(4155552671) {"message": 4155552671}',
    "2015 2016 2017 2018",
    "1017 2093 4111 1111 1111 1111 8812 9034",
    "3.14159265358979 0.4111111111111111 cost 1,234,567",
    "12345678-4111-1111-1111-111112345678",
    "a message at 1700000000, a call to 1 000 000 people, 1 200 300 office workers",
    "ZIP 02134-1234, ISBN 978-0-306-40615-7, order 4155552671",
    "sk-learn-is-a-machine-learning-library task-force-and-other-long-words",
    f"A key starts with {BEGIN} and ends with {END}. Keep it safe.",
    f"The line\n{BEGIN}\nopens a key. " + "More prose follows it. " * 12,
    "https://user:pass@host:port/path",
    "the secret is " + "0a" * 20,
    "http://localhost:8000/@ada postgres://ada:${PASSWORD}@db postgres://ada:***@db",
]
EXAMPLES = [(*key, marked) for key, examples in FOUND.items() for marked in examples]


def unmarked(marked):
    return re.sub("[«»]", "", marked)


def scan(name, pieces, *, cut=False):
    scanner, hits = CATALOG.detectors[name].scanner(), []
    for piece in pieces:
        settled = scanner.settled
        found = scanner.push(piece)
        assert settled <= scanner.settled and all(settled <= hit.start for hit in found)
        hits += found
    settled = scanner.settled
    last = scanner.close(cut=cut)
    assert all(settled <= hit.start for hit in last)
    return sorted((hit.start, hit.end, hit.detection, hit.text) for hit in hits + last)


@pytest.mark.parametrize(("name", "label", "marked"), EXAMPLES)
def test_a_value_is_covered_whole_wherever_the_text_is_cut(name, label, marked):
    text = unmarked(marked)
    expected = []
    for value in re.finditer("(?s)«(.*?)»", marked):
        start = len(unmarked(marked[: value.start()]))
        expected.append((start, start + len(value[1]), label, value[1]))
    for pieces in (*(cut(text, [at]) for at in range(len(text))), text):
        assert scan(name, pieces) == expected


@pytest.mark.parametrize("text", QUIET)
def test_code_versions_dates_coordinates_and_lists_are_left_alone(text):
    for name in ("pii", "secrets"):
        assert scan(name, [text]) == scan(name, text) == []


def test_a_date_stamp_is_not_a_card_though_one_in_ten_has_the_checksum():
    assert not scan("pii", [f"card used 202401051230{second:02}\n" for second in range(60)])


def test_only_the_chosen_entities_are_flagged():
    hits = scan("cards", ["ada@example.org 415-555-2671 4111111111111111"])
    assert [label for _, _, label, _ in hits] == ["card"]


def mixtures(seed, count):
    """Runs of examples, parts of examples and the characters that join or end a value."""
    rng = random.Random(seed)
    texts = [unmarked(marked) for _, _, marked in EXAMPLES] + QUIET
    values = [v for _, _, marked in EXAMPLES for v in re.findall("(?s)«(.*?)»", marked)]

    def fragment():
        text = rng.choice(texts)
        start = rng.randrange(len(text))
        filler = rng.choice(["a", "1", "1 ", "a.", "A"]) * rng.choice([1, 2, 4, 30, 140])
        options = [text, text[:start], text[start:][:12], rng.choice(values), filler]
        return rng.choice([*options, *rng.choices(" .-@:/(+\nx", k=3)])

    for _ in range(count):
        text = "".join(fragment() for _ in range(rng.randint(1, 7)))
        yield text, [rng.randrange(1000) for _ in range(6)], rng.random() < 0.5


@pytest.mark.parametrize("name", ["pii", "secrets"])
def test_any_mixture_is_flagged_the_same_however_it_is_cut(name):
    for text, points, was_cut in mixtures(seed=0, count=500):
        whole = scan(name, [text], cut=was_cut)
        assert scan(name, text, cut=was_cut) == whole, text
        assert scan(name, cut(text, points), cut=was_cut) == whole, text


@pytest.mark.parametrize(
    ("name", "before", "value"),
    [
        ("pii", "is ", "4111 1111 1111 111"),
        ("pii", "is ", "GB82 WEST 1234 5698 765"),
        ("pii", "is ", "ada@example.o"),
        ("pii", "is ", "415-555-267"),
        ("secrets", "is ", AWS[:-2]),
        ("secrets", "is ", JWT[:22]),
        ("secrets", "secret_key=", AWS_SECRET[:-2]),
        ("secrets", "postgres://ada:", "hunter2"),
        ("secrets", "", f"{BEGIN}\n{LINE[:12]}"),
    ],
)
def test_a_value_cut_just_short_still_counts(name, before, value):
    assert not scan(name, before + value)
    assert [text for *_, text in scan(name, before + value, cut=True)] == [value]


@pytest.mark.parametrize(
    ("name", "text", "held"),
    [
        ("pii", "Hello there, ", ""),
        ("pii", "Hello there", "there"),
        ("pii", "I have 12 apples ", ""),
        ("pii", "Call 415 555 ", "415 555 "),
        ("pii", "我爱芒果", ""),
        ("pii", "a" * 999, "a" * 128),
        ("secrets", "a" * 999, "a" * 11),
        ("secrets", "See https://example.org/a b", "b"),
        ("secrets", f"{BEGIN} opens a key. " + "More prose. " * 30, ""),
    ],
)
def test_only_what_is_needed_is_held_back(name, text, held):
    scanner = CATALOG.detectors[name].scanner()
    for character in text:
        scanner.push(character)
    assert text[scanner.settled :] == held


REPEATED = ["1", "1 ", "1.", ".", "@", "a@", "a.", "1:", "+1", "4111 ", "ab12 ", "sk-", "eyJ-"]


@pytest.mark.parametrize(
    ("start", "unit"),
    [
        *(("", unit) for unit in (*REPEATED, "://a:", "secret ", BEGIN)),
        (BEGIN, f"\n{LINE}"),
        (JWT, "c"),
    ],
)
def test_time_grows_in_proportion_to_the_text(start, unit):
    def seconds(length):
        text = start + unit * (length // len(unit))
        started = time.process_time()
        for name in ("pii", "secrets"):
            scan(name, [text])
            scan(name, re.findall("(?s).{1,8}", text))
        return time.process_time() - started

    # Eight times the text would take 64 times as long if the scan were quadratic.
    assert seconds(16_000) < 24 * seconds(2_000) + 0.05


def test_reference_data_is_not_loaded_for_plain_prose():
    program = (
        "import sys; from lastword.guard import builtin;"
        "builtin.RuleScanner(builtin.pii_rules(None)).push('I have 12 apples. ');"
        "assert not {'phonenumbers', 'stdnum', 'tlds'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
