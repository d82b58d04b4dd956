// Turns the numbers in the maps back into names. test/unit/printed-names.test.js pins the names that are
// printed.

type Numbers<Key extends string> = Readonly<Record<Key, number>>;

export function keyOf<Key extends string>(numbers: Numbers<Key>, number: number): Key | undefined {
  return (Object.keys(numbers) as Key[]).find((key) => numbers[key] === number);
}

/**
 * The enumerator's name in lower case, as in metrics. A number that only a newer veer knows is printed as it
 * is.
 */
export function nameOf<Key extends string>(numbers: Numbers<Key>, number: number): Lowercase<Key> {
  return (keyOf(numbers, number)?.toLowerCase() ?? String(number)) as Lowercase<Key>;
}
