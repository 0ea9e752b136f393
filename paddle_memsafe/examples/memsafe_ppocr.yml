# PaddleOCR configs have no _BASE_, so copy this block to the end of yours, and start the tool with
#
#   paddle-memsafe run tools/train.py -c your_config.yml
#
# The block is optional: these are the defaults, and `-o memsafe.oversize=cap` works without it.
memsafe:
  enable: true
  budget: auto      # or a size such as 12GiB, or a share such as 80%
  oversize: auto    # auto, band, tile, cap, error or off
  targets: bounded  # or off
  preflight: warn   # warn, error or off
  monitor: true
