"""`mend` changes nothing but what it lists."""

import contextlib
import errno
import io
import json
import os
import sys
import tempfile
from pathlib import Path

import pexpect
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from paddle_memsafe import scan_dataset
from paddle_memsafe.cli import main
from tests.support.images import claiming, encoded
from tests.support.ocr_project import label, rectangle
from tests.support.process import CLI, python

IMAGE = encoded()
WORDS = {
    "gbk": "小 学校 图片 中国 银行 发票 号码 北京市 合计 人民币 日期 地址 出口 鑫 增值税专用发票 ￥12.5 京A12345",
    "big5": "臺北 車站 出口 統一發票 合計 電話 學校 圖片 歡迎光臨 許功蓋",
    "shift_jis": "東京 駅 出口 こんにちは 領収書 合計 電話 ありがとう 株式会社 テスト 表示 ｶﾀｶﾅ",
    "euc_kr": "서울 출구 영수증 합계 전화 감사합니다 주식회사 학교 닭 2024년",
    "cp1252": "Müller Straße café größer naïve crème façade año 5€",
    "cp1251": "Москва выход школа телефон итого да нет",
}
UNICODE = " ".join(WORDS.values()) + " 😀 √ ① ±5°C © Việt مرحبا Ωμέγα 龘靐"
WORDS.update(dict.fromkeys(["utf-8", "utf-8-sig", "utf-16", "utf-16-le"], UNICODE))
BOXES = json.dumps(label([rectangle(5, 5, 40, 20)]))
FAR_BOXES = json.dumps(label([rectangle(5, 5, 30000, 20)]))


def mend(labels, *flags, images="."):
    """The exit status, and all that was printed."""
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(out):
        return main(["mend", "--images", str(images), "--labels", str(labels), *flags]), out.getvalue()


def write(labels, content, images=("a.jpg",)):
    for name in images:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(IMAGE)
    Path(labels).write_bytes(content if isinstance(content, bytes) else content.encode())


def coco(images, annotations):
    """From (id, file name) pairs, and the keys that each annotation has beyond the usual."""
    usual = {"category_id": 1, "bbox": [1, 1, 9, 9], "area": 81, "iscrowd": 0}
    return {
        "images": [{"id": key, "file_name": name, "height": 48, "width": 64} for key, name in images],
        "annotations": [{"id": index, **usual, **more} for index, more in enumerate(annotations)],
        "categories": [{"id": 1, "name": "a"}],
    }


def label_file(form, rows):
    if form == "coco":
        data = coco([row[:2] for row in rows], [{"image_id": key, "text": text} for key, _, text in rows])
        for annotation in data["annotations"]:
            annotation["id"] = f"box of {annotation['image_id']!r}"
        return json.dumps(data, ensure_ascii=False)
    if form == "det":
        rows = [(key, name, BOXES.replace('"text"', f'"{text}"')) for key, name, text in rows]
    return "".join(f"{name}\t{text}\r\n" for _, name, text in rows)


@st.composite
def labelled_sets(draw):
    encoding = draw(st.sampled_from(sorted(WORDS)))
    ids = st.one_of(st.integers(0, 99), st.sampled_from(["007", "7", "2024_01_05", "1e3", 3.5, 10**20]))
    keys = draw(st.lists(ids, min_size=1, max_size=25, unique=True))
    words = st.sampled_from(WORDS[encoding].split())
    rows = [(key, f"{draw(st.just('') | words)}{index}.jpg", draw(words)) for index, key in enumerate(keys)]
    return encoding, rows, draw(st.sets(st.integers(1, 25)))


@settings(max_examples=400)
@given(labelled_sets(), st.sampled_from(["rec", "det", "coco"]))
@example(("gbk", [(1, "图片1.jpg", "小"), (2, "2.jpg", "小")], set()), "det")
@example(("utf-8", [(index, f"{index}.jpg", word) for index, word in enumerate(["да", "нет"] * 9)], {3}), "rec")
@example(("utf-8", [(index, f"{index}.jpg", word) for index, word in enumerate("°±×©£½" * 9)], {3}), "rec")
def test_every_sound_sample_keeps_its_text_and_id_or_the_cause_is_named(labelled_set, form):
    encoding, rows, missing = labelled_set
    sound = [row for index, row in enumerate(rows) if index not in missing]
    original, expected = label_file(form, rows).encode(encoding), label_file(form, sound)
    with tempfile.TemporaryDirectory() as folder:
        labels, copy = Path(folder, "l.txt"), Path(folder, "l.mended.txt")
        write(labels, original, [Path(folder, name) for _, name, _ in sound])
        status, said = mend(labels, images=folder)
        if status:
            assert (status, "--encoding" in said, copy.exists(), encoding.startswith("utf")) == (2, True, False, False)
            assert mend(labels, "--encoding", encoding, images=folder)[0] == 0
        result = copy.read_bytes()
        assert labels.read_bytes() == original
    # A few GBK words are valid UTF-8 too, and nothing tells the two apart. Then the very bytes must stay.
    if status or "as utf-8." not in said or encoding.startswith("utf") or result != expected.encode(encoding):
        assert json.loads(result) == json.loads(expected) if form == "coco" else result.decode() == expected


@pytest.mark.parametrize("repeats", [1, 4, 3000])
def test_gbk_words_that_are_also_valid_utf8(repeats):
    text = "a.jpg\t小\na.jpg\t学校\n图片1.jpg\t图片\n" * repeats
    write("l.txt", text.encode("gbk"), ["a.jpg", "图片1.jpg"])
    status, said = mend("l.txt")
    assert (status, "says '小'" in said, "--encoding gb18030" in said) == (2, True, True)
    assert "a.jpg 学校" in mend("l.txt", "--encoding", "gb18030")[1]
    assert Path("l.mended.txt").read_text(encoding="utf-8") == text


PROSE = {
    "gbk": "这是一个中国公司的发票 我们可以在北京的银行使用 他们的工作时间是上午九点 请不要在这里停车 这个问题已经有了新的发展",
    "big5": "這是一個中國公司的發票 我們可以在臺北的銀行使用 他們的工作時間是上午九點 請不要在這裡停車 這個問題已經有了新的發展",
    "euc_kr": WORDS["euc_kr"] + " 이것은 한국에서 사용하는 영수증입니다",
    "cp1251": "Это счет на оплату товаров и услуг которые были получены в Москве после проверки состояния",
    "utf-16": UNICODE,
    "utf-16-le": UNICODE,
}


@pytest.mark.parametrize("encoding", PROSE)
def test_the_only_text_that_is_not_ascii_may_come_last(encoding):
    last_lines = "".join(f"a.jpg\t{word}\n" for word in PROSE[encoding].split())
    text = "a.jpg\tword\n" * 3 + f"a.jpg\t{'x' * 3_000_000}\n" + last_lines
    write("l.txt", text.encode(encoding))
    status, said = mend("l.txt")
    if sys.version_info < (3, 10) and not encoding.startswith("utf"):  # chardet 5 is trusted only about Unicode
        assert (status, "--encoding" in said) == (2, True)
    else:
        assert Path("l.mended.txt").read_text(encoding="utf-8") == text


@pytest.mark.parametrize("bytes_before_the_edge", range(1, 8))
def test_a_character_may_lie_across_two_blocks(bytes_before_the_edge):
    content = b"a.jpg\t".ljust((1 << 20) - bytes_before_the_edge, b" ") + "发票\n".encode()
    write("l.txt", content)
    assert "as utf-8." in mend("l.txt")[1]
    assert Path("l.mended.txt").read_bytes() == content


@pytest.mark.parametrize(
    ("encoding", "words"),
    [
        ("cp874", ["ใบเสร็จรับเงิน", "ขอบคุณครับ"]),
        ("cp874", ["สวัสดี", "ราคารวม"]),
        ("cp1256", ["فاتورة", "المجموع"]),
        ("cp1256", ["مرحبا بالعالم", "شكرا جزيلا"]),
        ("cp1255", ["חשבונית", "תודה רבה"]),
        ("cp1253", ["απόδειξη", "σύνολο"]),
        ("koi8_r", ["выход", "итого"]),
    ],
)
def test_two_lines_in_a_code_page_keep_their_text_or_are_refused(encoding, words):
    text = "".join(f"a.jpg\t{word}\n" for word in words)
    write("l.txt", text.encode(encoding))
    status, said = mend("l.txt")
    if status:
        assert (status, "--encoding" in said, Path("l.mended.txt").exists()) == (2, True, False)
        assert mend("l.txt", "--encoding", encoding)[0] == 0
    assert Path("l.mended.txt").read_text(encoding="utf-8") == text


@pytest.mark.parametrize("label", ["é", "5°", "+AGE-", "~{<:Ky2;S{#~}", "<meta charset=koi8-r>да"])
def test_utf8_is_not_taken_for_another_encoding(label):
    write("l.txt", f"BM1.jpg\t{label}\n", ["BM1.jpg"])
    assert "as utf-8." in mend("l.txt")[1]
    assert Path("l.mended.txt").read_bytes() == Path("l.txt").read_bytes()


def test_a_printed_fix_shows_the_text_that_its_guess_gives():
    write("l.txt", "a.jpg\tgrößer\ngone.jpg\tx\n".encode("cp1252"))
    for finding in scan_dataset(images=".", labels="l.txt", budget="16GiB"):
        check, command = finding.fix.splitlines()
        assert ("is a guess" in check, "größer" in check, "--encoding" in command) == (True, True, True)


def test_an_encoding_in_doubt_must_be_named():
    write("l.txt", "a.jpg\tMüller\n".encode("cp1252") * 20)
    status, said = mend("l.txt")
    assert (status, "--encoding" in said, "Müller" in said) == (2, True, True)
    assert "l.txt is not utf-8 text" in mend("l.txt", "--encoding", "utf-8")[1]
    assert "not a text encoding" in mend("l.txt", "--encoding", "base64")[1]
    assert sorted(os.listdir()) == ["a.jpg", "l.txt"]
    assert mend("l.txt", "--encoding", "cp1252")[0] == 0
    assert Path("l.mended.txt").read_text(encoding="utf-8") == "a.jpg\tMüller\n" * 20


def test_a_sound_file_is_copied_byte_for_byte():
    data = coco([(1, "a.jpg"), ("007", "a.jpg"), ("7", "a.jpg")], [{"image_id": key} for key in (1.0, "007", "7")])
    text = json.dumps({"info": {"by": "é"}, **data, "empty": []}, indent=3, ensure_ascii=False).replace("81", "8.10e1")
    for name, content in {"l.json": text + "\r\n", "l.txt": "a.jpg\t a\rb \u2028 \\ \r\na.jpg\t\t"}.items():
        write(name, content)
        assert mend(name)[0] == 0
        assert Path(name.replace(".", ".mended.")).read_bytes() == content.encode()


@pytest.mark.parametrize("bad", [[0], [1], [2], [0, 1], [1, 2], [0, 2]])
def test_any_entry_of_a_json_list_can_go(bad):
    names = [(index, "gone.jpg" if index in bad else "a.jpg") for index in range(3)]
    data = coco(names, [{"image_id": index} for index in range(3)])
    write("l.json", json.dumps(data, indent=1))
    assert mend("l.json")[1].count("left out ./gone.jpg: missing-file") == len(bad)
    kept = {key: [entry for entry in data[key] if entry["id"] not in bad] for key in ("images", "annotations")}
    assert json.loads(Path("l.mended.json").read_text()) == {**data, **kept}


@pytest.mark.parametrize(("flags", "kept"), [((), 3), (("--polygons", "ignored"), 4), (("--polygons", "required"), 1)])
def test_polygons_matter_only_where_the_trainer_reads_them(flags, kept):
    shapes = [[[1, 1, 9, 1, 9, 9]], [[1, 1, 9, 9]], [1, 1, 9, 1, 9, 9], [[1, 1, 30000, 1, 9, 9]]]
    annotations = [{"image_id": index, "segmentation": shape} for index, shape in enumerate(shapes)]
    write("l.json", json.dumps(coco([(index, "a.jpg") for index in range(4)], annotations)))
    assert mend("l.json", *flags)[0] == 0
    assert len(json.loads(Path("l.mended.json").read_text())["images"]) == kept


def test_ids_change_only_on_request():
    write("l.json", json.dumps(coco([("007", "a.jpg"), ("7", "a.jpg")], [{"image_id": "7"}, {"image_id": "007"}])))
    assert "gave an image a whole number as its id (2 times)" in mend("l.json", "--renumber-ids")[1]
    copy = json.loads(Path("l.mended.json").read_text())
    assert [entry["id"] for entry in copy["images"]] + [entry["image_id"] for entry in copy["annotations"]] == [
        1,
        2,
        2,
        1,
    ]


def test_only_the_bad_sample_goes():
    write("l.txt", f'a.jpg|{FAR_BOXES}\n["a.jpg", "gone.jpg", "b.jpg"]|{BOXES}\na.jpg|{BOXES}\n', ["a.jpg", "b.jpg"])
    assert mend("l.txt", "--delimiter", "|")[0] == 0
    assert Path("l.mended.txt").read_text() == f'["a.jpg","b.jpg"]|{BOXES}\na.jpg|{BOXES}\n'


URL = "https://images.invalid/sub/a.jpg"


@pytest.mark.parametrize("form", ["rec", "det", "coco"])
@pytest.mark.parametrize("others", [[], ["a.jpg"]])
def test_urls_are_kept(form, others):
    sound = [(index, name, "word") for index, name in enumerate([URL, "s3://bucket/b.jpg", *others])]
    write("l.txt", label_file(form, [*sound, (9, "gone.jpg", "word")]))
    status, said = mend("l.txt")
    assert (status, Path("l.mended.txt").read_bytes().decode()) == (0, label_file(form, sound))
    assert f"kept 2 samples not shown to be bad, such as {URL}" in said


def test_a_url_is_not_taken_for_a_prefix_and_does_not_excuse_a_bad_label():
    write("l.txt", f"{URL}\t{BOXES}\nC:/sub/a.jpg\t{BOXES}\n{URL}\t[{{\n", ["sub/a.jpg"])
    assert mend("l.txt")[0] == 0
    assert Path("l.mended.txt").read_text() == f"{URL}\t{BOXES}\nsub/a.jpg\t{BOXES}\n"


def test_an_xml_file_that_is_not_examined_keeps_its_sample():
    write("a.xml", "<a><size><height>48</height><width>64</width></size></a>")
    write("entity.xml", '<!DOCTYPE a [<!ENTITY h "48">]><a><size><height>&h;</height><width>64</width></size></a>')
    kept = "a.jpg a.xml\na.jpg https://images.invalid/b.xml\na.jpg entity.xml\n"
    write("l.txt", kept + "a.jpg gone.xml\n")
    assert mend("l.txt")[0] == 0
    assert Path("l.mended.txt").read_text() == kept


@pytest.mark.parametrize("number", [errno.EACCES, errno.EIO, errno.EMFILE])
def test_an_image_that_cannot_be_opened_just_now_is_kept(monkeypatch, number):
    def failing_open(path, *args, real_open=os.open, **keywords):
        if str(path).endswith("b.jpg"):
            raise OSError(number, os.strerror(number))
        return real_open(path, *args, **keywords)

    write("l.txt", "a.jpg\tx\nb.jpg\ty\njunk.jpg\tz\n", ["a.jpg", "b.jpg"])
    Path("junk.jpg").write_text("not an image")
    monkeypatch.setattr(os, "open", failing_open)
    assert os.strerror(number) in mend("l.txt")[1]
    assert Path("l.mended.txt").read_text() == "a.jpg\tx\nb.jpg\ty\n"


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere file names do not follow the locale")
def test_a_name_that_the_locale_cannot_spell_is_kept():
    write("l.txt", "a.jpg\tx\n照片.jpg\ty\n", ["a.jpg", "照片.jpg"])
    ascii_locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    run = python(*CLI, "mend", "--images", ".", "--labels", "l.txt", env=ascii_locale)
    assert (run.status, Path("l.mended.txt").read_bytes()) == (0, Path("l.txt").read_bytes()), run.err


@pytest.mark.parametrize("name", ["<1>.jpg", "<unk>_0.jpg", "<a.jpg", "{3F2A-77}.jpg"])
def test_a_list_may_start_as_xml_or_json_does(name):
    write("l.txt", f"{name}\t<b>\ngone.jpg\tx\n", [name])
    assert [finding.details["line"] for finding in scan_dataset(images=".", labels="l.txt", budget="16GiB")] == [2]
    assert mend("l.txt")[0] == 0
    assert Path("l.mended.txt").read_text() == f"{name}\t<b>\n"


@pytest.mark.parametrize(
    "start", ['<?xml version="1.0"?>\n<annotation>', "<annotation>", '<annotation verified="yes">']
)
def test_one_images_xml_is_still_told_from_a_list(start):
    write("a.xml", f"{start}\n\t<filename>a.jpg</filename>\n</annotation>\n")
    assert "is one image's XML file" in mend("a.xml")[1]


def test_every_change_is_listed():
    write("l.txt", "\ufeffsub\\a.jpg\tx\\y\r\rgone.jpg\tx\r", ["sub/a.jpg"])
    said = mend("l.txt")[1]
    assert Path("l.mended.txt").read_bytes() == b"sub/a.jpg\tx\\y\n"
    for change in ("byte order mark", "blank lines", "carriage returns", "backslashes", "left out ./gone.jpg"):
        assert change in said


@pytest.mark.parametrize("prefix", ["..\\..\\tool\\7\\", "/data/upload/3/", "C:\\Users\\me\\", "store/"])
def test_another_tools_prefix_is_removed(prefix):
    names = [(1, f"{prefix}a.jpg"), (2, f"{prefix}sub/b.jpg")]
    write("l.json", json.dumps(coco(names, [{"image_id": 1}])), ["img/a.jpg", "img/sub/b.jpg"])
    (finding,) = scan_dataset(images="img", labels="l.json", budget="16GiB")
    assert (finding.code, "prefix" in finding.message) == ("missing-file", True)
    assert f"removed the prefix {prefix} from a path (2 times)" in mend("l.json", images="img")[1]
    assert scan_dataset(images="img", labels="l.mended.json", budget="16GiB") == []


def test_a_label_is_never_moved_to_another_image_of_the_same_name():
    write("l.txt", "val/a.jpg\tx\ntrain/b.jpg\ty\n", ["a.jpg", "val/c.jpg", "train/b.jpg"])
    assert mend("l.txt")[0] == 0
    assert Path("l.mended.txt").read_text() == "train/b.jpg\ty\n"
    write("k.txt", "day1/a.jpg\tx\nday2/a.jpg\ty\n")
    assert "would be the same image" in mend("k.txt")[1]


@pytest.mark.parametrize("ending", ["full disk", "kill"])
def test_no_half_written_copy_is_left(ending):
    write("l.txt", "a.jpg\tword\n" * 2000)
    handler = "signal.SIG_IGN" if ending == "full disk" else "signal.SIG_DFL"
    code = f"""
import resource, signal, sys
from paddle_memsafe.cli import main, mend
signal.signal(signal.SIGXFSZ, {handler})
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))
sys.exit(main(["mend", "--images", ".", "--labels", "l.txt"]))
"""
    run = python("-c", code)
    assert run.status != 0
    assert not Path("l.mended.txt").exists()
    if ending == "full disk":
        assert ("cannot write l.mended.txt" in run.err, sorted(os.listdir())) == (True, ["a.jpg", "l.txt"])
    assert mend("l.txt")[0] == 0


def test_progress_shows_on_a_terminal():
    Path("a.jpg").write_bytes(claiming((48, 64)))
    Path("l.txt").write_text("a.jpg\tword\n" * 2048)
    words = [*CLI, "mend", "--images", ".", "--labels", "l.txt"]
    child = pexpect.spawn(sys.executable, words, env={**os.environ, "TERM": "xterm"}, timeout=60)
    child.expect("Checking.*2048/2048")
    child.expect("Wrote l.mended.txt")
    child.close()
