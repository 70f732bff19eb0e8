"""Small templates, one a line, that cover the language. They are rendered with VARIABLES."""
# ruff: noqa: E501

VARIABLES = {
    "s": " Héllo, wörld 😀\u3000\n",
    "n": 7,
    "x": 2.5,
    "nothing": None,
    "limits": ["inf", "-Infinity", "nan"],
    "words": ["b", "A", "c", "a"],
    "d": {"b": 1, "A": [1.0, None, True], "é": {"q": "it's"}, "items": "key", "pop": "key"},
    "people": [{"name": "Bo", "age": 30, "pet": {"kind": "cat"}}, {"name": "al", "age": 4}, {"name": "Cy", "age": 30}],
}

EXPRESSIONS = r"""
1, 1.0, 1e3, 1_000, 1e16, 1e15, 0.0001, 0.00001, 1.5E-7, 0.1 + 0.2, -0.0, 18446744073709551615, 123456789.125
true, True, false, none, None, missing, (), (1,), [], {}, [1, [2, (3, 4)], {'a': {}},], {1: 2, 1.0: 3, none: 4}
'a' "b" 'c', 'it\'s', "\"", '\'"', '\x41\u00e9\U0001F600\101\0\a\b\f\v\t\r\n\\', '\d\ ', '}}', '%}', '\x7f\xa0\u200b'
dict({'a': 1}, b=2, **{'c' ~ 1: 3, 'a': 4}), [1, 2] | join(**{'d': '-'}), dict(**{})
1 + 2 * 3 - 4, 2 ** 3 ** 2, -2 ** 2, 2 ** -1, 7 / 2, 4 / 2, +n, - - n, true + true, 1 + 2 ~ 3 if false else 1 ~ 2 * 3
n // 2, -n // 2, n // -2, n % 3, -n % 3, n % -3, x // 1, -x // 1, x % 1, -x % 2, x % -2, 4.0 % -2, 1 // 0.1
'ab' * 2, 2 * 'ab', 'a' * -1, [1] * 2, (1,) * 2, [1] + [2], (1,) + (2,), 1 ~ none ~ missing ~ [s] ~ true
1 < 2 < 3, 1 < 2 > 3, 1 == 1.0 == true, 'a' < 'B', 'é' > 'z', [1, 2] < [1, 3], [1] <= [1], [] >= [1], 1 != '1'
[1] == (1,), {'a': 1, 'b': 2} == {'b': 2, 'a': 1}, none == none, missing == absent, missing == none, range(1) == [0]
9007199254740993 == 9007199254740992.0, 9007199254740993 > 9007199254740992.0
'é' in s, '' in '', 'z' not in s, 'b' in d, 1 in d, 'A' in words, 1 in missing, missing in words, 'b' in d.keys()
0 or '' or [] or 'last', 1 and 'x', 0 and missing.y, 1 or missing.y, not s, not 1 == 2, not none is none, not {}
1 if n else 2, 1 if not n, 1 if false else 2 if false else 3, (1 if false) is defined, 1 if true if false
s[1], s[2], s[-3], s[99], s[-99], s[true], s[1:3], s[:-2], s[::-1], s[8::2], s[5:2], s[-99:99], s[5:1:-2], s[none:2]
words[0], words.1, words[-1], words[4], words[1:], words[::-1], words[:0], words[:], (1, 2)[1:], [[1, 2]].0.1
words['a'], words[1.0], d[0], d[[]], nothing.a, nothing[0], nothing['a'], n.a, n[0], s.a, s['type'], d[missing]
d.b, d['é'].q, d['items'], d.items is callable, d.pop is defined, d['pop'], {}['items'] is defined, {}['items']['a']
s.title is defined, s['index'] is defined, words.append is defined, words.count is defined, d.__class__, d._a
s.strip(), s.lstrip(), s.rstrip(), s.strip(' H\n\u3000😀'), 'èé'.strip('é'), s.strip(''), s.strip(none), '\x1c\x85'.strip()
s.split(), s.split(' '), s.split('l', 1), s.split(none, 1), ''.split(), ''.split(','), 'aaa'.split('aa'), s.split(maxsplit=0)
s.rsplit('l', 1), s.rsplit(none, 1), 'aaa'.rsplit('aa'), 'a\r\nb\n\nc\u2028'.splitlines(), 'a\r\nb'.splitlines(true)
s.replace('l', 'L'), s.replace('l', '', 2), 'éa'.replace('', '-'), ''.replace('', '-'), 'ab'.replace('', '-', 2)
s.startswith(' H'), s.endswith(('x', '\n')), s.startswith(()), s.removeprefix(' Hé'), s.removesuffix('\n'), s.removesuffix('z')
s.find('w'), s.find('z'), s.find(''), s.rfind('l'), s.rfind('z'), s.count('l'), s.partition('ö'), s.partition('z')
s.upper(), s.lower(), s.title(), 'ßǆ aB'.capitalize(), 'ΟΔΟΣ ΣΑΣ. Σ İ'.lower(), "it's a-b_c".title(), 'ßﬁ'.upper()
'12'.isdigit(), ''.isdigit(), '1a'.isdigit(), '٣'.isdecimal(), 'aé'.isalpha(), ' \n'.isspace(), ', '.join(words), '-'.join(d)
'{} {}{{}}'.format(1, 'a'), '{1}{0}{k}'.format('a', none, k=[s]), '%s %d%% %r' % (s, 2, s), '%s' % words, '%s-%s' | format(1, 2)
d.get('b'), d.get('z'), d.get('z', 1), d.keys() | list, d.values() | list, d.items() | list, d.items() | length, d.copy()
words.index('c'), words.count('a'), words.copy(), (1, 1).count(1)
s | trim, s | trim(' H'), nothing | trim, missing | trim, 1 | string, d | string, missing | string, -1 | abs, -x | abs
s | length, words | count, d | length, missing | length, s | list, d | list, missing | list, range(3) | list
missing | default('a'), nothing | default('a'), '' | default('a', true), 0 | d(1, boolean=true), missing | default
s | upper, s | lower, nothing | lower, 'aB cD' | capitalize, "it's a-b (c) ßd" | title, 11 | replace(1, 2, 1)
'a\n\nb\r\nc\n' | indent, 'a\n\nb' | indent(2, true), 'a\n\nb' | indent('> ', blank=true), '' | indent(first=true)
'12' | int, ' -1_2.9 ' | int, 'a' | int, 'a' | int(5), nothing | int, x | int, true | int, '' | int, '+3' | int, '0x1' | int
'1e3' | float, '.5' | float, 'a' | float, n | float, '1_' | float, [] | float, '+-1' | float
x | round, 3.5 | round, 2.675 | round(2), n | round, -0.2 | round, x | round(0, 'ceil'), 2.678 | round(2, method='floor'), n | round(1, 'ceil'), -0.2 | round(0, 'ceil')
d | tojson, s | tojson, '"\\/\b\f\x01\x7f<&' | tojson, (1, 2) | tojson, {1: 1, none: 2, true: 3, 1.5: 4} | tojson
d | tojson(indent=2), [[], {}] | tojson(indent=0), [1] | tojson(indent='\t'), d | tojson(sort_keys=true)
s | tojson(ensure_ascii=true), '\x7f' | tojson(true), d | tojson(separators=(',', ':')), d | tojson(indent=1, separators=[';', '='])
limits | map('float') | list, limits | map('float') | list | tojson
words | first, words | last, s | first, s | last, d | first, d | last, [] | first, [] | last, missing | first
words | reverse | list, s | reverse, words | select | reverse, d | items | list, missing | items | list
words | join, words | join(', '), [1, none] | join(0), people | join('/', attribute='name'), missing | join
words | sort, words | sort(reverse=true), words | sort(case_sensitive=true), people | sort(attribute='age,name')
d | dictsort, d | dictsort(true), d | dictsort(reverse=true), {'a': 2, 'b': 1} | dictsort(by='value')
words | unique | list, people | unique(attribute='age') | list, words | min, words | max, [] | max, people | max(attribute='age')
[1, 2.5] | sum, people | sum(attribute='age', start=1), [[1], [2]] | sum(start=[])
words | map('upper') | list, words | map('replace', 'a', 'z') | list, people | map(attribute='pet') | list, nothing | map('x') | list
people | map(attribute='pet.kind', default='none') | list, d | items | map(attribute='0') | join
[0, 1, ''] | select | list, [0, 1] | reject | list, range(5) | select('odd') | list, words | reject('in', ['a', 'b']) | list
people | selectattr('pet') | list, people | selectattr('age', '>', 5) | list, people | rejectattr('pet', 'defined') | list
people | selectattr('age', 'equalto', 30) | first, 'yes' if [] | select, nothing | selectattr('a') | list
n is odd, n is even, n is divisibleby 7, n is divisibleby(2), n is in [7], n is not eq 7, n is ge 7, n is lt(7), n is sameas true
false is sameas false, nothing is sameas none, 1 is true, true is true, 0 is false, n is defined and x is defined
range(2, 9, 3) | list, range(3, 0, -1) | list, range(0) | list, range(5)[1:3] | list, range(5)[-1], 2 in range(3)
dict(a=1), dict(d, b=2), dict([('a', 1)]), namespace(a=1).a, namespace({'a': 1})['a'], namespace().a, strftime_now is defined
strftime_now('%Y, 100%%'), tools, documents, add_generation_prompt, bos_token, eos_token, sep_token is defined
('<' + '<' | safe + '"&\'') | string ~ '<', '<' | e | e ~ '', ((' < ' | safe | trim) + '<') ~ '', '<' | safe == '<'
""".strip().split("\n")

KINDS = [
    "missing",
    "none",
    "true",
    "1",
    "1.5",
    "s",
    "words",
    "(1,)",
    "d",
    "range(1)",
    "d.items()",
    "(words|select)",
    "namespace()",
    "range",
]
TESTS = [
    "defined",
    "undefined",
    "none",
    "boolean",
    "integer",
    "float",
    "number",
    "string",
    "mapping",
    "iterable",
    "sequence",
    "callable",
]

STATEMENTS = r"""
{% set n = namespace(a='x' * 2, b=[1] + [2]) %}{% set a, b = n.a, n.b %}{% set n.a = n.a + 'y' %}{% set n.b = n.b + [n.b] %}{{ a, b, n.a, n.b }}
{% set n = namespace(a='x' * 2, b=[1] + [2]) %}{% for i in n.b %}{% set n.b = n.b + n.b %}{% set n.a = n.a ~ i ~ n.a %}{% endfor %}{{ n.a, n.b }}
{% if n > 7 %}a{% elif n > 6 %}b{% else %}c{% endif %}{% if missing %}d{% endif %}{% if 1: %}e{% endif %}
{% for w in words %}{{ loop.index, loop.index0, loop.revindex, loop.revindex0, loop.first, loop.last, loop.length }}{% endfor %}
{% for w in words %}{{ loop.previtem }}<{{ w }}>{{ loop.nextitem }}{{ loop.depth }}{{ loop['index'] }}{{ loop.other }}{% endfor %}
{% for w in words if w != 'a' %}{{ w, loop.index, loop.last }}{% endfor %}{% for c in s %}[{{ c }}]{% endfor %}
{% for k, v in d.items() %}{{ k }}={{ v }}{% endfor %}{% for a, (b, c) in [(1, 'xy')] %}{{ a, b, c }}{% endfor %}
{% for a in 1, 2 %}{% for b in [3, 4] if loop.first %}{{ loop.index }}{% endfor %}{{ loop.index }}{% endfor %}{{ a }}{{ loop }}
{% for a in missing %}a{% else %}b{% endfor %}{% for a in [1] %}c{% else %}d{% endfor %}{% for a in [1] %}{% break %}{% else %}e{% endfor %}
{% for a in range(9) %}{% if a is odd %}{% continue %}{% elif a > 5 %}{% break %}{% endif %}{{ a }}{% endfor %}
{% set ns = namespace(done=false) %}{% for w in words if not ns.done %}{{ w }}{% set ns.done = w == 'A' %}{% endfor %}
{% set ns = namespace(done=false) %}{% for w in words if not ns.done %}{{ w, loop.last }}{% set ns.done = true %}{% endfor %}
{% set a = 1 %}{% for i in [1, 2] %}{{ a }}{% set a = a + i %}{{ a }}{% endfor %}{{ a }}{% if a %}{% set a = 5 %}{% endif %}{{ a }}
{% for i in [1, 2] %}{{ b }}{% if i == 1 %}{% set b = 1 %}{% endif %}{{ b }}{% endfor %}{{ b }}
{% for i in [1] %}[{{ n }}]{% endfor %}{% set n = 1 %}{{ n }}
{% for i in [1] %}[{{ n }}]{% endfor %}{% if x %}{% set n = 1 %}{% endif %}{% set n = 2 %}
{% macro f() %}[{{ n }}{{ x }}]{% endmacro %}{{ f() }}{% set n = 1 %}{% set x = x + 1 %}{{ f() }}
{% set a, b = 1, 2 %}{% set a, b = b, a %}{% set c = 1, %}{{ a, b, c }}{% set ns = namespace() %}{% set ns.a, b = 'xy' %}{{ ns.a }}
{% set a %} {{ n }}{% set n = 0 %} {% endset %}{{ [a, n] }}{% set b | trim | upper %} a {% endset %}{{ b }}
{% filter upper | replace('A', 'b') %}a{{ s }}{% endfilter %}{% generation %}g{% set n = 0 %}{% endgeneration %}{{ n }}
{% macro f(a, b=a ~ '!', c=none) %}{{ a }}{{ b }}{{ c }}{% endmacro %}{{ f(1) }}{{ f(1, 2) }}{{ f(c=1, a=2) }}{{ f() | length }}
{% macro f(k) %}{% if k %}{{ k }}{{ f(k - 1) }}{{ k }}{% endif %}{% endmacro %}{{ f(40) }}{% set g = f %}{{ g(1) }}
{% macro f() %}{{ w }}{% set n = 0 %}{% endmacro %}{% for w in words %}{{ f() }}{% macro g() %}{{ w }}{% endmacro %}{{ g() }}{% endfor %}{{ n }}
{% macro f(o) %}{% set o.a = o.a + 1 %}{% endmacro %}{% set ns = namespace(a=1) %}{{ f(ns) }}{% set ns.me = ns %}{{ ns.me.me.a }}
{% if false %}{{ 1 | unheard_of }}{% endif %}{{ (1 is unheard_of) if false }}{{ {'a': {'b': 1}} }}{# {{ #}{ { % }}
""".strip().split("\n")

# Both jinja2 and we refuse these.
ERRORS = r"""
{{ missing.a }}
{{ missing[0] }}
{{ missing + 1 }}
{{ missing | tojson }}
{{ missing | int }}
{{ missing() }}
{{ 'a' + 1 }}
{{ 'a' + nothing }}
{{ [1] + (1,) }}
{{ 1 < 'a' }}
{{ 1 in s }}
{{ 'a' in nothing }}
{{ [] in d }}
{{ (1, []) in d }}
{{ ''.strip(1) }}
{{ x | round(0, 'up') }}
{{ words | sum(start='') }}
{{ n / 0 }}
{{ n % 0 }}
{{ nothing | length }}
{{ nothing[1:] }}
{{ words[::0] }}
{{ words | select | length }}
{{ words | select | last }}
{{ d.keys() | tojson }}
{{ s | items | list }}
{{ s.split('') }}
{{ words.append(1) }}
{{ d.update({}) }}
{{ s.trim() }}
{{ '%s %s' % 1 }}
{{ '{}'.format() }}
{{ range(100001) }}
{{ raise_exception('no') }}
{{ s | trim(1, 2) }}
{{ d | tojson(width=1) }}
{{ namespace(_a=1) }}
{% set d.a = 1 %}
{% set a, b = words %}
{% set true = 1 %}
{% for a in n %}{% endfor %}
{% for a in nothing %}{% endfor %}
{% macro f(a) %}{% endmacro %}{{ f(1, 2) }}
{% macro f(a) %}{% endmacro %}{{ f(b=2) }}
{% break %}
{% if n %}
{% endif %}
{% for a in words %}{% endif %}
{{ }}
{{ 1 + }}
{{ 1 1 }}
{{ (1 }}
{{ 'a }}
{{ '\x4' }}
{{ n
{# n
{% raw %} a
{{ n && n }}
""".strip().split("\n")
