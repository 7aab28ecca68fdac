import io

import pydicom
from pydicom.dataset import FileMetaDataset
from pydicom.encaps import encapsulate


def dicom(stored, syntax=None, frame=None, bare=False, **elements):
    """A slice with these stored values. `frame` is their encoding in `syntax`, and a `bare` file has no header."""
    file = pydicom.Dataset()
    file.file_meta = FileMetaDataset()
    file.SOPClassUID, file.SOPInstanceUID, file.Modality = pydicom.uid.CTImageStorage, "1.2.3", "CT"
    file.set_pixel_data(stored, "MONOCHROME2", 8 * stored.itemsize, generate_instance_uid=False)
    for name, value in elements.items():
        if name.startswith("PixelPadding"):
            file.add_new(name, "SS" if value < 0 else "US", value)
        else:
            setattr(file, name, value)
    if frame is not None:
        file.file_meta.TransferSyntaxUID, file.PixelData = syntax, encapsulate([frame])
        file["PixelData"].VR = "OB"
    elif syntax:
        file.compress(syntax)
    out = io.BytesIO()
    if bare:
        del file.file_meta
        file.save_as(out, implicit_vr=True, little_endian=True)
    else:
        file.save_as(out, enforce_file_format=True)
    return out.getvalue()
