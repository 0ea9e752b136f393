# List this file under _BASE_ in a PaddleDetection config, and the plain `python tools/train.py` is protected:
#
#   _BASE_: ['mask_rcnn_r50_fpn_1x_coco.yml', 'memsafe.yml']
#
# PaddleDetection calls this tag as it loads the config.
memsafe_hook: !!python/object/apply:paddle_memsafe.enable []

# Override a value in your own config, or with `-o memsafe.paste=chunk`.
memsafe:
  enable: true
  paste: rle      # rle, chunk, cap or off
  budget: auto    # or a size such as 12GiB, or a share such as 80%
