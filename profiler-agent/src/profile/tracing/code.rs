//! How decoders get code. Files and processes stay on one thread, which answers their questions.

use foldhash::HashMap;

use super::kcore::Kcore;
use super::owners::Thread;
use super::setup::Setup;
use crate::image::Images;
use crate::trace::pt::is_kernel;
use crate::trace::{CodeMapping, CodeMemory, ImageId, Location};

/// The kernel, in which an offset is an address.
pub const KERNEL: ImageId = ImageId(u32::MAX);

const PAGE: u64 = 4096;

/// What a decoder asks about the thread with some serial number.
#[derive(Clone, Copy)]
pub enum Question {
    Mapping(u64),
    Code(Location, usize),
    IsTraced(u64),
}

pub enum Answer {
    Mapping(CodeMapping),
    Code(Vec<u8>),
    Yes,
    No,
}

pub fn answer(question: Question, thread: &Thread, images: &mut Images, setup: &Setup) -> Answer {
    let mut image_at = |address| {
        let mapping = thread.space.find(address)?;
        Some((mapping, mapping.image(thread.task.tid, images)))
    };
    let answer = match question {
        Question::Mapping(address) => image_at(address)
            .filter(|(_, image)| image.is_readable())
            .map(|(mapping, image)| {
                Answer::Mapping(CodeMapping {
                    start: mapping.start,
                    end: mapping.end,
                    image: ImageId(image.id),
                    offset: mapping.offset,
                })
            }),
        Question::Code(at, length) => images.get(at.image.0).map(|image| {
            let mut code = vec![0; length];
            let read = image.read(at.offset, &mut code);
            code.truncate(read);
            Answer::Code(code)
        }),
        Question::IsTraced(address) => image_at(address)
            .is_some_and(|(mapping, image)| {
                setup.is_in_filter(Some(&image.module.path), mapping.offset_of(address))
            })
            .then_some(Answer::Yes),
    };
    answer.unwrap_or(Answer::No)
}

/// The answers so far, by serial number and page or address.
#[derive(Default)]
pub struct Known {
    mappings: HashMap<(u64, u64), Option<CodeMapping>>,
    is_traced: HashMap<(u64, u64), bool>,
}

impl Known {
    pub fn keep_small(&mut self) {
        const MOST: usize = 1 << 14;
        if self.mappings.len() + self.is_traced.len() > MOST {
            *self = Self::default();
        }
    }
}

/// The address space of one thread, with the kernel.
pub struct Memory<'a> {
    /// The thread's serial number. Without one, there is no code at all.
    pub thread: Option<u64>,
    pub kernel: Option<(&'a Kcore, usize)>,
    pub setup: &'a Setup,
    pub known: &'a mut Known,
    pub ask: &'a mut dyn FnMut(u64, Question) -> Answer,
}

impl CodeMemory for Memory<'_> {
    fn mapping(&mut self, address: u64) -> Option<CodeMapping> {
        let thread = self.thread?;
        if is_kernel(address) {
            return self.kernel.map(|_| CodeMapping {
                start: 1 << 63,
                end: u64::MAX,
                image: KERNEL,
                offset: 1 << 63,
            });
        }
        let known = self.known.mappings.entry((thread, address / PAGE));
        *known.or_insert_with(|| match (self.ask)(thread, Question::Mapping(address)) {
            Answer::Mapping(mapping) => Some(mapping),
            _ => None,
        })
    }

    fn read(&mut self, at: Location, into: &mut [u8]) -> usize {
        if let (KERNEL, Some((kcore, version))) = (at.image, self.kernel) {
            return kcore.read(version, at.offset, into);
        }
        let question = Question::Code(at, into.len());
        let Some(Answer::Code(code)) = self.thread.map(|thread| (self.ask)(thread, question))
        else {
            return 0;
        };
        into[..code.len()].copy_from_slice(&code);
        code.len()
    }

    fn is_traced(&mut self, address: u64) -> bool {
        match self.thread.filter(|_| self.setup.has_filters()) {
            None => true,
            Some(_) if is_kernel(address) => self.setup.is_in_filter(None, address),
            Some(thread) => *self
                .known
                .is_traced
                .entry((thread, address))
                .or_insert_with(|| {
                    matches!((self.ask)(thread, Question::IsTraced(address)), Answer::Yes)
                }),
        }
    }
}
