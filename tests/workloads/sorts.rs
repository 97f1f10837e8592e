//! Generic code and some of the standard library, to be decoded.

#[inline(never)]
fn largest<T: Ord + Clone>(mut items: Vec<T>) -> Option<T> {
    items.sort();
    items.last().cloned()
}

fn main() {
    let words: Vec<String> = std::env::args().collect();
    let lengths = words.iter().map(String::len).collect();
    println!("{:?} {:?}", largest(words), largest::<usize>(lengths));
}
