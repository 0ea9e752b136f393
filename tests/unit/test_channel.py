import multiprocessing
import os
from pathlib import Path

import pytest

from paddle_memsafe import Finding
from paddle_memsafe.monitor.channel import Channel, LoadingNote
from paddle_memsafe.monitor.messages import LoaderFinding, LoaderSpike, Origin, RecordStarted

ORIGIN = Origin(1, 2)


def test_every_reader_gets_every_message_once(tmp_path):
    messages = [LoaderFinding(ORIGIN, Finding("bad-label", "warning", "图\n", "", "a\nb.jpg")), RecordStarted(3, "x")]
    first, second = Channel(tmp_path), Channel(tmp_path)
    for message in messages:
        first.send(message)
    assert first.receive() == second.receive() == messages
    assert first.receive() == []


def test_a_message_that_is_half_written_waits_and_a_torn_one_is_skipped(tmp_path):
    channel = Channel(tmp_path)
    channel.send(RecordStarted(1, "x"))
    line = (tmp_path / "messages").read_bytes()
    (tmp_path / "messages").write_bytes(line[:10] + b"\n" + line[:20])
    assert channel.receive() == []
    with (tmp_path / "messages").open("ab") as file:
        file.write(line[20:])
    assert channel.receive() == [RecordStarted(1, "x")]


def send_many(folder, sender):
    for number in range(200):
        Channel(folder).send(LoaderSpike(ORIGIN, "x" * 3000 * sender, number))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_processes_do_not_interleave(tmp_path):
    senders = [multiprocessing.get_context("fork").Process(target=send_many, args=(tmp_path, n)) for n in (1, 2, 3)]
    for sender in senders:
        sender.start()
    for sender in senders:
        sender.join()
    assert len({(len(message.sample), message.bytes) for message in Channel(tmp_path).receive()}) == 600


def test_a_key_is_new_to_one_caller(tmp_path):
    assert [Channel(tmp_path).is_new(key) for key in ("a/b", "a/b", "c")] == [True, False, True]


@pytest.mark.parametrize("sample", [7, "7", "#图.jpg"])
def test_the_sample_being_loaded(tmp_path, sample):
    channel = Channel(tmp_path)
    with LoadingNote(channel) as note:
        note.write("a longer name that came before.jpg")
        note.write(sample)
        assert channel.samples_loading() == channel.samples_loading(os.getpid()) == [sample]
        assert channel.samples_loading(os.getpid() + 1) == []
    assert channel.samples_loading() == []


def test_without_its_folder_nothing_raises():
    channel = Channel(Path(os.devnull))
    channel.send(RecordStarted(1, "x"))
    with LoadingNote(channel) as note:
        note.write("a.jpg")
    assert (channel.receive(), channel.samples_loading(), channel.is_new("a")) == ([], [], True)
