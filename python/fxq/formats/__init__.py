"""Weight formats, one to a file. Importing a format's file registers it by its name."""

from fxq.formats import int4 as int4
from fxq.formats import int4_symmetric as int4_symmetric
from fxq.formats import int8 as int8
