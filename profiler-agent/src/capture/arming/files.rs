//! What each file has for each rule.

use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::rc::Rc;

use anyhow::{Error, anyhow};
use foldhash::HashMap;

use crate::image::Image;
use crate::probe::{self, Role, Rule, Site, Subject, Target};

/// Past this many files, all are forgotten.
const MAX_FILES: usize = 4096;
/// How many near names and files an explanation can draw on.
const MAX_HINTS: usize = 512;

/// A file's content. A breakpoint at an offset that was found in other content would crash its target.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Content([u64; 5]);

impl Content {
    pub fn of(file: &File) -> Option<Self> {
        let file = file.metadata().ok()?;
        Some(Self([
            file.dev(),
            file.ino(),
            file.len(),
            file.mtime() as u64,
            file.mtime_nsec() as u64,
        ]))
    }
}

/// What the search for one rule has met.
#[derive(Default)]
struct Search {
    near: Vec<String>,
    refusal: Option<String>,
    has_start: bool,
    has_end: bool,
}

pub struct Files {
    pub rules: Vec<Rule>,
    searches: Vec<Search>,
    paths: Vec<PathBuf>,
    sites: HashMap<Content, Rc<[Vec<Site>]>>,
}

impl Files {
    pub fn new(rules: Vec<Rule>) -> Self {
        Self {
            searches: rules.iter().map(|_| Search::default()).collect(),
            rules,
            paths: Vec::new(),
            sites: HashMap::default(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.paths.is_empty()
    }

    /// The sites of each rule.
    pub fn sites(&mut self, image: &Image, content: Content) -> Rc<[Vec<Site>]> {
        if let Some(known) = self.sites.get(&content) {
            return Rc::clone(known);
        }
        if self.sites.len() == MAX_FILES {
            self.sites.clear();
        }
        if self.paths.len() < MAX_HINTS {
            self.paths.push(PathBuf::from(&*image.module.path));
        }
        let search = |(rule, search): (&Rule, &mut Search)| {
            let found = probe::sites_in(rule, image).unwrap_or_else(|error| {
                search.refusal = Some(format!("{error:#}"));
                probe::Found::default()
            });
            let room = MAX_HINTS.saturating_sub(search.near.len());
            search.near.extend(found.near.into_iter().take(room));
            for site in &found.sites {
                let is_start = matches!(site.role, Role::Entry | Role::Begin);
                search.has_start |= is_start;
                search.has_end |= !is_start;
            }
            // Until another file has the name, it is the reason that the trigger is not armed.
            if let Some(refusal) = search
                .refusal
                .take_if(|_| search.has_start && search.has_end)
            {
                log::warn!("{refusal}; only other files' functions of that name are timed");
            }
            found.sites
        };
        let sites: Rc<[_]> = self
            .rules
            .iter()
            .zip(&mut self.searches)
            .map(search)
            .collect();
        self.sites.insert(content, Rc::clone(&sites));
        sites
    }

    /// Whether both a start and an end have been found for a rule.
    pub fn is_found(&self, slot: usize) -> bool {
        self.searches[slot].has_start && self.searches[slot].has_end
    }

    /// Why a rule has had no sites, and whether that is a refusal.
    pub fn absence(&self, slot: usize) -> Option<(Error, bool)> {
        let (rule, search) = (&self.rules[slot], &self.searches[slot]);
        let missing =
            |target: &Target| probe::explain_missing_target(target, &search.near, &self.paths);
        let error = match (&rule.subject, search.has_start, search.has_end) {
            (Subject::Syscall { .. }, ..) | (_, true, true) => return None,
            _ if let Some(refusal) = &search.refusal => return Some((anyhow!("{refusal}"), true)),
            _ if self.is_empty() => anyhow!(
                "no process of the scope has run, so `{}` has no probes",
                rule.name()
            ),
            (Subject::Pair { end, .. }, true, false) => missing(&end.target),
            (Subject::Pair { begin, .. }, false, true) => missing(&begin.target),
            _ => probe::explain_missing(rule, &search.near, &self.paths),
        };
        Some((error, false))
    }

    /// Whether a rule names its file, which may be loaded later.
    pub fn awaits_file(&self, slot: usize) -> bool {
        let in_file =
            |target: &Target| matches!(target, Target::Function(name) if name.file.is_some());
        let is_named = match &self.rules[slot].subject {
            Subject::Function(name) => {
                name.file.is_some() && !self.paths.iter().any(|path| name.admits(path))
            }
            Subject::Pair { begin, end } => in_file(&begin.target) || in_file(&end.target),
            Subject::Syscall { .. } => false,
        };
        is_named && self.searches[slot].refusal.is_none()
    }
}
