"""Changes a record in a file of `torch.save`, and gives it a checksum that matches."""

import io
import zipfile

from sameloss.common.checkpoint.inspection.opening import open_checkpoint


def resealed(content, record, change):
    with (
        zipfile.ZipFile(io.BytesIO(content)) as old,
        zipfile.ZipFile(out := io.BytesIO(), "w") as new,
    ):
        for member in old.infolist():
            raw = old.read(member)
            new.writestr(member.filename, change(raw) if record(member) else raw)
    return out.getvalue()


def is_pickle(member):
    return member.filename.endswith("/data.pkl")


def change_tensor(path, name):
    """Flip the last bit of the tensor's first value."""
    view = open_checkpoint(path).contents.tensors[name].shards[0].array
    at = view.span[0]
    members = zipfile.ZipFile(path).infolist()
    start = max(m.header_offset for m in members if m.header_offset < view.extent.offset)

    def flipped(raw):
        return raw[:at] + bytes([raw[at] ^ 1]) + raw[at + 1 :]

    path.write_bytes(resealed(path.read_bytes(), lambda m: m.header_offset == start, flipped))


def change_pickle(path, old, new):
    def replaced(raw):
        assert old in raw
        return raw.replace(old, new)

    path.write_bytes(resealed(path.read_bytes(), is_pickle, replaced))
