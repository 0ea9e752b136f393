"""Words that are hard to quote on Windows."""

WORDS = {
    # The word, then its form for cmd.exe, and for PowerShell if that differs.
    r"configs\det\a.yml": [r"configs\det\a.yml"],
    "budget=80%": ["budget=80%"],
    r"D:\我的 数据\a.yml": [r'"D:\我的 数据\a.yml"'],
    "a=[1,2]": ['"a=[1,2]"'],
    "a={b: 'c'}": ["\"a={b: 'c'}\""],
    "a&b|c>d^e(f);@g": ['"a&b|c>d^e(f);@g"'],
    "-x.y": ['"-x.y"'],
    "$HOME's": ['"$HOME\'s"', "'$HOME''s'"],
    "a%OS%b": ['"a"%"OS"%"b"', '"a%OS%b"'],
    "“字”‘s’": ['"“字”‘s’"', "'“字”‘‘s’’'"],
}
LOST_WORDS = ['a=["x y", "&z"]', "", "D:\\my data\\", 'a\\"b']
