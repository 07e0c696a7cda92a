// Writes zod.json: the schemas that zod gives everyday types, each with a value that fits.
// Run it where `npm install zod` has been: node zod.mjs > zod.json
import { z } from "zod";

const Node = z.object({ name: z.string(), get children() { return z.array(Node); } });
const cat = z.object({ kind: z.literal("cat"), lives: z.int() });
const dog = z.object({ kind: z.literal("dog"), good: z.boolean() });
const types = {
  email: [z.email(), "ada@example.com"],
  url: [z.url(), "https://example.com/a?b=1"],
  uuid: [z.uuid(), "123e4567-e89b-42d3-a456-426614174000"],
  guid: [z.guid(), "123e4567-e89b-42d3-a456-426614174000"],
  ulid: [z.ulid(), "01ARZ3NDEKTSV4RRFFQ69G5FAV"],
  cuid2: [z.cuid2(), "tz4a98xxat96iws9zmbrgj3a"],
  nanoid: [z.nanoid(), "V1StGXR8_Z5jdHi6B-myT"],
  emoji: [z.emoji(), "🎉"],
  base64: [z.base64(), "aGk="],
  jwt: [z.jwt(), "eyJhbGciOiJIUzI1NiJ9.e30.abc"],
  hostname: [z.hostname(), "example.com"],
  ipv4: [z.ipv4(), "10.0.0.1"],
  ipv6: [z.ipv6(), "2001:db8::1"],
  cidr: [z.cidrv4(), "10.0.0.0/8"],
  phone: [z.e164(), "+14155550100"],
  date: [z.iso.date(), "2026-02-28"],
  time: [z.iso.time(), "12:30:00"],
  datetime: [z.iso.datetime(), "2026-02-28T12:30:00Z"],
  local_datetime: [z.iso.datetime({ local: true }), "2026-02-28T12:30:00"],
  duration: [z.iso.duration(), "P3DT4H"],
  bounded_string: [z.string().min(2).max(5), "abc"],
  regex: [z.string().regex(/^[A-Z]{2}-\d+$/), "AB-12"],
  password: [z.string().regex(/^(?=.*\d)(?=.*[a-z]).{8,}$/), "abcdefg1"],
  word: [z.string().regex(/\bcat\b/), "a cat"],
  affixes: [z.string().startsWith("a").endsWith("z"), "abz"],
  lowercase: [z.string().lowercase(), "abc"],
  template: [z.templateLiteral([z.int(), "px"]), "12px"],
  integer: [z.int(), -12],
  positive: [z.number().positive().max(10), 2.5],
  cents: [z.number().multipleOf(0.01), 1.25],
  float32: [z.float32(), 1.5],
  float64: [z.float64(), 1.5],
  enumeration: [z.enum(["a", "b"]), "b"],
  nullable: [z.string().nullable(), null],
  with_default: [z.int().default(3), 4],
  array: [z.array(z.string()).min(1).max(3), ["a"]],
  tuple: [z.tuple([z.string(), z.int()]), ["a", 1]],
  record: [z.record(z.string(), z.int()), { a: 1 }],
  enum_record: [z.record(z.enum(["a", "b"]), z.int()), { a: 1, b: 2 }],
  union: [z.union([z.string(), z.int()]), "a"],
  discriminated: [z.discriminatedUnion("kind", [cat, dog]), { kind: "dog", good: true }],
  exclusive: [z.xor([z.string().min(2), z.string().max(0)]), "ab"],
  intersection: [z.intersection(z.looseObject({ a: z.int() }), z.looseObject({ b: z.int() })), { a: 1, b: 2 }],
  recursive: [Node, { name: "a", children: [{ name: "b", children: [] }] }],
  json: [z.json(), { a: [1] }],
  anything: [z.unknown(), [1]],
  never: [z.object({ a: z.never().optional() }), {}],
};
const rows = [];
for (const [name, [type, value]] of Object.entries(types)) {
  const object = z.object({ value: type });
  object.parse({ value });
  const schemas = ["draft-2020-12", "draft-7"].map((target) => z.toJSONSchema(object, { target }));
  const differs = JSON.stringify(schemas[0].properties) !== JSON.stringify(schemas[1].properties);
  rows.push([name, schemas[0], value]);
  if (differs) rows.push([`${name}_draft7`, schemas[1], value]);
}
console.log(`[\n${rows.map((row) => JSON.stringify(row)).join(",\n")}\n]`);
