//! Which function of an image holds an offset, from the best source that knows.

use std::cell::OnceCell;
use std::fs::File;
use std::rc::Rc;
use std::sync::Arc;

use foldhash::HashMap;

use super::debug::DebugFile;
use super::plt::{self, Target};
use super::symbols::Symbols;
use super::{Elf, Function, Image, debuginfod, demangle};
use crate::text::printable;

/// An image's cache of names starts again at this size.
const MAX_NAMES: usize = 1 << 16;

/// What has been read to name an image's functions.
#[derive(Debug, Default)]
pub struct Names {
    symbols: OnceCell<Symbols>,
    by_start: HashMap<u64, Arc<str>>,
    /// While a debug file is awaited, how many downloads had arrived when it was last looked for.
    arrivals: Option<u64>,
}

impl Image {
    /// The function that holds the file `offset`.
    pub fn function(&self, offset: u64) -> Function {
        let (Some(file), Some(elf)) = (&self.file, &self.elf) else {
            let is_file = self.module.path.starts_with('/');
            return Function {
                name: if is_file {
                    self.module.unnamed(offset)
                } else {
                    self.module.path.clone()
                },
                start: None,
            };
        };
        self.take_arrival(elf);
        let Names {
            symbols,
            by_start,
            arrivals,
        } = &mut *self.names.borrow_mut();
        let mut named = |start, name: &dyn Fn() -> Option<Arc<str>>| {
            if by_start.len() >= MAX_NAMES {
                by_start.clear();
            }
            let name = || name().unwrap_or_else(|| self.module.unnamed(start));
            Function {
                name: by_start.entry(start).or_insert_with(name).clone(),
                start: Some(start),
            }
        };
        // Before symbols, so that a Go function has one name whether or not it was stripped.
        if let Some(function) = self
            .go_functions(offset..offset.saturating_add(1))
            .find(|function| function.range.contains(&offset))
        {
            return named(function.range.start, &|| Some(printable(&function.name)));
        }

        let symbols = symbols.get_or_init(|| {
            if debuginfod::is_enabled()
                && self.module.path.starts_with('/')
                && !self.has_all_symbols()
            {
                *arrivals = Some(debuginfod::arrivals());
                debuginfod::request(&elf.build_id);
            }
            self.read_symbols(file, elf)
        });
        let symbol = |start| symbols.name(file, start).map(|name| demangle(&name));
        if let Some(start) = symbols.sized(offset) {
            return named(start, &|| symbol(start));
        }
        if let Some(entry) = plt::entry(file, elf, offset) {
            return named(entry.start, &|| {
                let name = match plt::target(file, elf, entry.clone())? {
                    Target::Symbol(name) => demangle(&name),
                    Target::Resolver(start) => symbol(start)?,
                };
                Some(format!("{name}@plt").into())
            });
        }
        match self.start_without_size(symbols, offset) {
            Some(start) => named(start, &|| symbol(start)),
            None => Function {
                name: self.module.unnamed(offset),
                start: None,
            },
        }
    }

    /// Starts again with the debug file, if that has been downloaded in the background.
    fn take_arrival(&self, elf: &Elf) {
        let (mut names, now) = (self.names.borrow_mut(), debuginfod::arrivals());
        if names.arrivals.is_some_and(|seen| seen != now) {
            names.arrivals = Some(now);
            if let Some(debug) = debuginfod::cached(&elf.build_id, debuginfod::DEBUG_FILE)
                && debug.elf.full_symbol_table().is_some()
            {
                self.debug.replace(Some(Some(Rc::new(debug))));
                *names = Names::default();
            }
        }
    }

    /// The start of a function whose symbol has no size, or which has no symbol.
    fn start_without_size(&self, symbols: &Symbols, offset: u64) -> Option<u64> {
        let last = self
            .frames()?
            .last_before(self.file.as_ref()?, self.elf.as_ref()?, offset);
        let label = symbols.open_ended(offset);
        match last {
            Some(last) if label > Some(last.start) => label,
            // If a symbol there has a size, it has ended.
            Some(last)
                if last.contains(&offset) && symbols.sized(last.start) != Some(last.start) =>
            {
                Some(last.start)
            }
            Some(_) => None,
            None => label,
        }
    }

    fn read_symbols(&self, file: &File, elf: &Elf) -> Symbols {
        Symbols::read(file, elf, self.symbol_file(file, elf))
    }

    /// The file that has the symbols which were stripped from this one.
    pub(super) fn symbol_file(&self, file: &File, elf: &Elf) -> Option<Rc<DebugFile>> {
        let more = || {
            let debug = self.debug_file();
            debug
                .filter(|debug| debug.elf.full_symbol_table().is_some())
                .or_else(|| DebugFile::mini(file, elf).map(Rc::new))
        };
        let is_stripped = elf.full_symbol_table().is_none();
        is_stripped.then(more).flatten()
    }
}
