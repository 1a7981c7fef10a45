"""`vision-recipes prepare`: turn labelled images into DEST/train/<class>/ and DEST/val/<class>/.

command.py has the steps. Each from_*.py module reads one layout as a stream of samples. The
examples' reader, image_folder, decides here too what is junk, an image or a split.
"""

import sys

from ..examples import ROOT

sys.path.append(str(ROOT / "imagenet_elastic"))  # for its image_folder
