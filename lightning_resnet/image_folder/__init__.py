"""Read a folder of images sorted by class, in whatever state people and systems left it.

For a tidy folder the samples, their order and their labels are torchvision's ImageFolder's.
Read `dataset` and `transforms` first: they are what a training step sees.
"""

# ruff: noqa: F401
from .dataset import BAD, PictureDataset, mix_seeds, readable
from .decoding import FORMATS, MAX_PIXELS, STUBS, SUFFIXES, load_picture, printable
from .labels import LABEL_FILES
from .listing import Scanner
from .loading import DataWait, Loader, outlast_sigterm
from .pictures import Pictures
from .splits import PREPARE_HINT, TRAIN_NAMES, VAL_FRACTION, VAL_NAMES, held_out
from .transforms import Preprocessing, normalise, train_transform, val_transform
from .unlabelled import list_unlabelled, unlabelled_batches
from .walking import JUNK, NEVER_PICTURES, SKIP_HINT, Walker
