"""Which words of a command are secrets."""

import shlex

import pytest

from paddle_memsafe.findings import Finding
from paddle_memsafe.masking import masked, masked_words, secrets_in

SECRET = "Zq81x-77"


@pytest.mark.parametrize("secret", [SECRET, f"two {SECRET}", f"it's {SECRET}", f"a,{SECRET}=="])
@pytest.mark.parametrize(
    "words",
    ["--token {}", "--token={}", "--hf-token {}", "--apiKey {}", "--key {}", "--sk {}", "-o wandb.api_key={}",
     "-o Global.password={}", "AWS_SECRET_ACCESS_KEY={}", "--client_secret {}",
     "-o wandb.key={}", "--openai_key {}", "--api_keys {}"],
)  # fmt: skip
def test_a_named_value(words, secret):
    command = ["x.py", *(word.format(secret) for word in words.split()), "--lr", "3"]
    expected = ["x.py", *words.format("MASKED").split(), "--lr", "3"]
    assert masked_words(command) == shlex.split(masked(shlex.join(command))) == expected
    assert secrets_in(command) == [secret]


@pytest.mark.parametrize(
    ("word", "expected"),
    [
        ("https://me:{}@example.invalid/a.jpg", "https://me:MASKED@example.invalid/a.jpg"),
        ("https://example.invalid/a.jpg?X-Amz-Signature={}", "https://example.invalid/a.jpg?X-Amz-Signature=MASKED"),
        ("wandb={{project: p, api_key: {}}}", "wandb={project: p, api_key: MASKED}"),
        ('{{"password": "{}"}}', '{"password": "MASKED"}'),
        ("rtsp://me@example.invalid:a/{}@example.invalid", "rtsp://me@example.invalid:MASKED@example.invalid"),
        ('{{"password": "ab,{}"}}', '{"password": "MASKED"}'),
        ("Cookie: a=1; session={}", "Cookie: MASKED"),
        ("Authorization: Token {}", "Authorization: MASKED"),
    ],
)
def test_a_secret_inside_a_word(word, expected):
    command = ["x.py", word.format(SECRET)]
    assert masked_words(command) == shlex.split(masked(shlex.join(command))) == ["x.py", expected]


def test_ordinary_options_stay():
    line = (
        "tools/infer_kie_token_ser.py --use_token --lr 3 --max_tokens 512 --tokenizer bert --task det --mask m.png "
        "--max_token 512 --num_pass 10 --pad_token PAD --no-auth data --classes stamp=0,signature=1,text=2 "
        "-o use_token=true sort_key=area Loss.key=head_out keypoint=17 bypass=1 weights=https://example.invalid:80/a"
    )
    assert (masked(line), masked_words(line.split())) == (line, line.split())


def test_only_a_finding_with_a_secret_is_copied():
    """Copies of a scan's million findings would double its memory."""
    plain = Finding("bad-label", "error", "It is empty.", "Remove it.", "a.jpg", details={"options": ["epoch=3"]})
    assert plain.masked() is plain
    secret = Finding("bad-label", "error", "It is empty.", "Remove it.", details={"options": [f"api_key={SECRET}"]})
    assert secret.masked().details == {"options": ["api_key=MASKED"]}
